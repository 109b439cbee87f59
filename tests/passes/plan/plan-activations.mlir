// RUN: pyqpipe opt %s --passes plan-weights,plan-activations --recipe %S/w8a8.toml --calibration %S/../one.npy | filecheck %s
// one.npy holds one sample, the number 1, so the values that calibration sees stand here.

!one = !torch.vtensor<[1,1],f32>
!x = !torch.vtensor<[1,2,2],f32>
!w = !torch.vtensor<[2,2,1],f32>

// CHECK-LABEL: @only_what_buys_speed_is_quantized(
func.func @only_what_buys_speed_is_quantized(%one: !one loc("one")) -> !x {
  // CHECK-SAME: relu = #qpipe.quant<"uint8", 2.000000e+00 : f32, 0 : i64>
  // CHECK-SAME: x = #qpipe.quant<"uint8", 1.000000e+00 : f32, 0 : i64>
  // One quantize at the end of a kernel stands for those inside it, and a MaxPool moves codes.
  // CHECK: "onnx.Conv"{{.*}} {qpipe.covered_by = "relu", qpipe.names = ["first"], qpipe.operands = ["x", unit]} :
  // CHECK-NEXT: "onnx.Relu"{{.*}}qpipe.result = "relu"
  // CHECK-NEXT: "onnx.MaxPool"{{.*}}qpipe.result = "relu"
  // A result that no integer op reads stays float.
  // CHECK-NEXT: "onnx.Conv"{{.*}} {qpipe.names = ["second"], qpipe.operands = ["relu", unit], qpipe.spare = "second"} :
  // CHECK-NEXT: "onnx.Neg"{{.*}} {qpipe.names = ["negative"]} :
  // CHECK-NEXT: "onnx.Sqrt"{{.*}} {qpipe.names = ["nan"]} :
  // CHECK-NEXT: "onnx.Conv"{{.*}}qpipe.skip = "calibration found NaN, infinity or a mask in 'nan'"
  %pixels = "qpipe.weight"() {key = "pixels", value = [0.0, 255.0]} : () -> !x loc("pixels")
  %w = "qpipe.weight"() {key = "w", value = 1.0} : () -> !w loc("w")
  %x = torch.operator "onnx.Mul"(%one, %pixels) {qpipe.names = ["x"]} : (!one, !x) -> !x loc("x")
  %first = torch.operator "onnx.Conv"(%x, %w) {qpipe.names = ["first"]} : (!x, !w) -> !x loc("first")
  %relu = torch.operator "onnx.Relu"(%first) {qpipe.names = ["relu"]} : (!x) -> !x loc("relu")
  %pool = torch.operator "onnx.MaxPool"(%relu) {qpipe.names = ["pool"], torch.onnx.kernel_shape = [1 : si64]} : (!x) -> !x loc("pool")
  %second = torch.operator "onnx.Conv"(%pool, %w) {qpipe.names = ["second"]} : (!x, !w) -> !x loc("second")
  %negative = torch.operator "onnx.Neg"(%second) {qpipe.names = ["negative"]} : (!x) -> !x loc("negative")
  %nan = torch.operator "onnx.Sqrt"(%negative) {qpipe.names = ["nan"]} : (!x) -> !x loc("nan")
  %third = torch.operator "onnx.Conv"(%nan, %w) {qpipe.names = ["third"]} : (!x, !w) -> !x loc("third")
  return %third : !x
}
