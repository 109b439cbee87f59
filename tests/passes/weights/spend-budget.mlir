// RUN: pyqpipe opt %s --passes plan-weights,spend-budget{size=169000} --recipe %S/blocks.toml --calibration %S/../one.npy | filecheck %s
// one.npy holds one sample, the number 1, so the values that calibration sees stand here.

!one = !torch.vtensor<[1,1],f32>
!x = !torch.vtensor<[4,64],f32>
!w = !torch.vtensor<[64,64],f32>

// There is room for 10 bits between the two. The errors of one reach the output a thousand times smaller.
// CHECK-LABEL: @bits_go_where_errors_matter(
func.func @bits_go_where_errors_matter(%one: !one loc("one")) -> !x {
  // CHECK: key = "faint", qpipe.encoding = {bits = 2
  // CHECK: key = "strong", qpipe.encoding = {bits = 8
  %rows = "qpipe.weight"() {key = "rows", value = 1.0} : () -> !x loc("rows")
  %faint = "qpipe.weight"() {key = "faint", value = 0.001} : () -> !w loc("faint")
  %strong = "qpipe.weight"() {key = "strong", value = 1.0} : () -> !w loc("strong")
  %x = torch.operator "onnx.Mul"(%one, %rows) : (!one, !x) -> !x loc("x")
  %y = torch.operator "onnx.MatMul"(%x, %faint) : (!x, !w) -> !x loc("y")
  %z = torch.operator "onnx.MatMul"(%x, %strong) : (!x, !w) -> !x loc("z")
  %sum = torch.operator "onnx.Add"(%y, %z) : (!x, !x) -> !x loc("sum")
  return %sum : !x
}
