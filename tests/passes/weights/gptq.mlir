// RUN: pyqpipe opt %s --passes plan-weights,gptq --recipe %S/gptq.toml --calibration %S/../one.npy | filecheck %s
// one.npy holds one sample, the number 1, so the values that calibration sees stand here.

!one = !torch.vtensor<[1,1],f32>
!x = !torch.vtensor<[64,8],f32>
!w = !torch.vtensor<[8,1],f32>
!y = !torch.vtensor<[64,1],f32>

// CHECK-LABEL: @later_weights_make_up_for_earlier_ones(
func.func @later_weights_make_up_for_earlier_ones(%one: !one loc("one")) -> (!y, !y) {
  // All inputs are equal, so only the sum of the weights counts. The nearest codes, 7 and seven 0s, sum to 7, not 9.8.
  // CHECK: key = "w.codes", value = dense<{{.}}[1], [0], [1], [0], [1], [0], [0], [7]]>
  // CHECK: key = "unseen", qpipe.encoding =
  // CHECK: Notice: unseen: is rounded to the nearest values and not by GPTQ, since the samples gave it only zeros
  %rows = "qpipe.weight"() {key = "rows", value = 1.0} : () -> !x loc("rows")
  %w = "qpipe.weight"() {key = "w", value = [[0.4], [0.4], [0.4], [0.4], [0.4], [0.4], [0.4], [7.0]]} : () -> !w loc("w")
  %unseen = "qpipe.weight"() {key = "unseen", value = 0.5} : () -> !w loc("unseen")
  %x = torch.operator "onnx.Mul"(%one, %rows) {qpipe.names = ["x"]} : (!one, !x) -> !x loc("x")
  %zeros = torch.operator "onnx.Sub"(%x, %x) {qpipe.names = ["zeros"]} : (!x, !x) -> !x loc("zeros")
  %y = torch.operator "onnx.MatMul"(%x, %w) {qpipe.names = ["y"]} : (!x, !w) -> !y loc("y")
  %z = torch.operator "onnx.MatMul"(%zeros, %unseen) {qpipe.names = ["z"]} : (!x, !w) -> !y loc("z")
  return %y, %z : !y, !y
}
