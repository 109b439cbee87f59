// RUN: pyqpipe opt %s --passes plan-float16 --recipe %S/float16.toml --calibration %S/../one.npy | filecheck %s
// one.npy holds one sample, the number 1, so the values that calibration sees stand here.

!one = !torch.vtensor<[1,1],f32>

// CHECK-LABEL: @by_the_samples_and_by_the_recipe(
func.func @by_the_samples_and_by_the_recipe(%one: !one loc("one")) -> (!one, !one) {
  // CHECK: "onnx.Mul"{{.*}} {qpipe.names = ["fits"]} :
  // CHECK-NEXT: "onnx.Add"{{.*}} {qpipe.names = ["too_near"], qpipe.overflows = true} :
  // CHECK-NEXT: "onnx.Neg"{{.*}} {qpipe.float32 = "the recipe says so", qpipe.names = ["chosen"]} :
  %large = "qpipe.weight"() {key = "large", value = 2.0e+04} : () -> !one loc("large")
  %fits = torch.operator "onnx.Mul"(%one, %large) {qpipe.names = ["fits"]} : (!one, !one) -> !one loc("fits")
  %too_near = torch.operator "onnx.Add"(%fits, %fits) {qpipe.names = ["too_near"]} : (!one, !one) -> !one loc("too_near")
  %chosen = torch.operator "onnx.Neg"(%one) {qpipe.names = ["chosen"]} : (!one) -> !one loc("chosen")
  return %too_near, %chosen : !one, !one
}
