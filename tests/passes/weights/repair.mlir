// RUN: pyqpipe opt %s --passes plan-weights,repair --recipe %S/blocks.toml --calibration %S/../one.npy | filecheck %s
// one.npy holds one sample, the number 1, so the values that calibration sees stand here.

!one = !torch.vtensor<[1,1],f32>
!x = !torch.vtensor<[64,8],f32>
!w = !torch.vtensor<[8,8],f32>

// CHECK-LABEL: @what_it_cannot_measure_is_left_to_gptq(
func.func @what_it_cannot_measure_is_left_to_gptq(%one: !one loc("one")) -> (!x, !x) {
  // CHECK: key = "w.indices"
  // CHECK: key = "unseen", qpipe.encoding =
  // CHECK: key = "shared", qpipe.encoding =
  %rows = "qpipe.weight"() {key = "rows", value = 1.0} : () -> !x loc("rows")
  %w = "qpipe.weight"() {key = "w", value = 0.5} : () -> !w loc("w")
  %unseen = "qpipe.weight"() {key = "unseen", value = 0.5} : () -> !w loc("unseen")
  %shared = "qpipe.weight"() {key = "shared", value = 0.5} : () -> !w loc("shared")
  %x = torch.operator "onnx.Mul"(%one, %rows) : (!one, !x) -> !x loc("x")
  %zeros = torch.operator "onnx.Sub"(%x, %x) : (!x, !x) -> !x loc("zeros")
  %y = torch.operator "onnx.MatMul"(%x, %w) : (!x, !w) -> !x loc("y")
  %z = torch.operator "onnx.MatMul"(%zeros, %unseen) : (!x, !w) -> !x loc("z")
  %once = torch.operator "onnx.MatMul"(%y, %shared) : (!x, !w) -> !x loc("once")
  %twice = torch.operator "onnx.MatMul"(%once, %shared) : (!x, !w) -> !x loc("twice")
  return %twice, %z : !x, !x
}
