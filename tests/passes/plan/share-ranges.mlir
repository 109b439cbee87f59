// RUN: pyqpipe opt %s --passes 'plan-weights,share-ranges{uses=2},record-means' --recipe %S/w8a8.toml --calibration %S/../one.npy | filecheck %s
// one.npy holds one sample, the number 1, so the values that calibration sees stand here.

!one = !torch.vtensor<[1,1],f32>
!x = !torch.vtensor<[2,2],f32>

// CHECK-LABEL: @steps_share_a_range_and_get_no_bias(
func.func @steps_share_a_range_and_get_no_bias(%one: !one loc("one")) -> !x {
  // CHECK: "onnx.MatMul"{{.*}} {qpipe.names = ["first"], qpipe.shared_range = 0 : i64} :
  // CHECK-NEXT: "onnx.MatMul"{{.*}} {qpipe.names = ["second"], qpipe.shared_range = 0 : i64} :
  // CHECK-NEXT: "onnx.MatMul"{{.*}} {qpipe.means = {{.*}}qpipe.names = ["last"]} :
  %rows = "qpipe.weight"() {key = "rows", value = [[1.0, 4.0], [3.0, 6.0]]} : () -> !x loc("rows")
  %step = "qpipe.weight"() {key = "step", value = 0.5} : () -> !x loc("step")
  %head = "qpipe.weight"() {key = "head", value = 2.0} : () -> !x loc("head")
  %x = torch.operator "onnx.Mul"(%one, %rows) {qpipe.names = ["x"]} : (!one, !x) -> !x loc("x")
  %first = torch.operator "onnx.MatMul"(%x, %step) {qpipe.names = ["first"]} : (!x, !x) -> !x loc("first")
  %second = torch.operator "onnx.MatMul"(%first, %step) {qpipe.names = ["second"]} : (!x, !x) -> !x loc("second")
  %last = torch.operator "onnx.MatMul"(%second, %head) {qpipe.names = ["last"]} : (!x, !x) -> !x loc("last")
  return %last : !x
}
