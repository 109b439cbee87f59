// RUN: pyqpipe opt %s --passes plan-weights,smooth-quant --recipe %S/w8a8.toml --calibration %S/../one.npy | filecheck %s
// one.npy holds one sample, the number 1, so the values that calibration sees stand here.

!one = !torch.vtensor<[1,1],f32>
!signs = !torch.vtensor<[2,1],f32>
!channels = !torch.vtensor<[12],f32>
!x = !torch.vtensor<[2,12],f32>
!w = !torch.vtensor<[12,1],f32>

// CHECK-LABEL: @an_outlier_channel_gets_a_factor(
func.func @an_outlier_channel_gets_a_factor(%one: !one loc("one")) -> (!signs, !signs) {
  // CHECK: [[W:%.+]] = "qpipe.weight"() {key = "w.equalized", {{.*}}[1.000000e+00], [5.000000e-01]]>
  // CHECK: [[FACTORS:%.+]] = "qpipe.weight"() {key = "x.equalized.factors", {{.*}}1.000000e+00, 1.562500e-02]>
  // CHECK-NEXT: [[X:%.+]] = torch.operator "onnx.Mul"(%{{.+}}, [[FACTORS]]) {qpipe.names = ["x.equalized"], qpipe.smoothed_range = dense<[-2.000000e+00, 2.000000e+00]>
  // CHECK-NEXT: "onnx.MatMul"([[X]], [[W]])
  // CHECK-NEXT: [[EVEN:%.+]] = torch.operator "onnx.Tanh"
  // CHECK-NEXT: "onnx.MatMul"([[EVEN]],
  %signs = "qpipe.weight"() {key = "signs", value = [[1.0], [-1.0]]} : () -> !signs loc("signs")
  %sizes = "qpipe.weight"() {key = "sizes", value = [1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 128.0]} : () -> !channels loc("sizes")
  %w = "qpipe.weight"() {key = "w", value = [[1.0], [1.0], [1.0], [1.0], [1.0], [1.0], [1.0], [1.0], [1.0], [1.0], [1.0], [0.0078125]]} : () -> !w loc("w")
  %v = "qpipe.weight"() {key = "v", value = 1.0} : () -> !w loc("v")
  %rows = torch.operator "onnx.Mul"(%one, %signs) {qpipe.names = ["rows"]} : (!one, !signs) -> !signs loc("rows")
  %x = torch.operator "onnx.Mul"(%rows, %sizes) {qpipe.names = ["x"]} : (!signs, !channels) -> !x loc("x")
  %y = torch.operator "onnx.MatMul"(%x, %w) {qpipe.names = ["y"]} : (!x, !w) -> !signs loc("y")
  %even = torch.operator "onnx.Tanh"(%x) {qpipe.names = ["even"]} : (!x) -> !x loc("even")
  %z = torch.operator "onnx.MatMul"(%even, %v) {qpipe.names = ["z"]} : (!x, !w) -> !signs loc("z")
  return %y, %z : !signs, !signs
}
