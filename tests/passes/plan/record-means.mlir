// RUN: pyqpipe opt %s --passes plan-weights,record-means --recipe %S/w8a8.toml --calibration %S/../one.npy | filecheck %s
// one.npy holds one sample, the number 1, so the values that calibration sees stand here.

!one = !torch.vtensor<[1,1],f32>
!x = !torch.vtensor<[2,2],f32>

// CHECK-LABEL: @of_the_input_and_of_the_result(
func.func @of_the_input_and_of_the_result(%one: !one loc("one")) -> !x {
  // CHECK: "onnx.MatMul"{{.*}}qpipe.means = {input = dense<[2.000000e+00, 5.000000e+00]> : tensor<2xf32>, result = dense<[7.000000e+00, -3.000000e+00]>
  %rows = "qpipe.weight"() {key = "rows", value = [[1.0, 4.0], [3.0, 6.0]]} : () -> !x loc("rows")
  %w = "qpipe.weight"() {key = "w", value = [[1.0, 1.0], [1.0, -1.0]]} : () -> !x loc("w")
  %x = torch.operator "onnx.Mul"(%one, %rows) {qpipe.names = ["x"]} : (!one, !x) -> !x loc("x")
  %y = torch.operator "onnx.MatMul"(%x, %w) {qpipe.names = ["y"]} : (!x, !x) -> !x loc("y")
  return %y : !x
}
