// RUN: pyqpipe opt %s --passes plan-weights,plan-dynamic-scales --recipe %S/w8a8.toml --calibration %S/../one.npy | filecheck %s
// one.npy holds one sample, the number 1, so the values that calibration sees stand here.

!one = !torch.vtensor<[1,1],f32>
!w = !torch.vtensor<[2,2],f32>
!rest = !torch.vtensor<[4094,2],f32>
!x = !torch.vtensor<[4096,2],f32>

// CHECK-LABEL: @a_few_huge_rows_ruin_a_static_scale(
func.func @a_few_huge_rows_ruin_a_static_scale(%one: !one loc("one")) -> !x {
  // CHECK: "onnx.MatMul"{{.*}} {qpipe.dynamic = 1 : i64, qpipe.names = ["hurt"]} :
  // CHECK: Notice: hurt: takes run-time scales: about {{[0-9]+}} dB, for 17 with one
  %spikes = "qpipe.weight"() {key = "spikes", value = [[100.0, 0.0], [0.0, -100.0]]} : () -> !w loc("spikes")
  %rest = "qpipe.weight"() {key = "rest", value = 0.0} : () -> !rest loc("rest")
  %v = "qpipe.weight"() {key = "v", value = 0.5} : () -> !w loc("v")
  %rows = torch.operator "onnx.Concat"(%spikes, %rest) {qpipe.names = ["rows"], torch.onnx.axis = 0 : si64} : (!w, !rest) -> !x loc("rows")
  %spiky = torch.operator "onnx.Mul"(%one, %rows) {qpipe.names = ["spiky"]} : (!one, !x) -> !x loc("spiky")
  %hurt = torch.operator "onnx.MatMul"(%spiky, %v) {qpipe.names = ["hurt"]} : (!x, !w) -> !x loc("hurt")
  return %hurt : !x
}
