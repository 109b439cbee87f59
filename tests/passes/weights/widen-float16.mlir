// RUN: pyqpipe opt %s --passes widen-float16 | filecheck %s

!x = !torch.vtensor<[1,2],f16>
!w = !torch.vtensor<[2,2],f16>

// CHECK-LABEL: @only_inputs_and_outputs_stay_float16(
func.func @only_inputs_and_outputs_stay_float16(%x: !x) -> !x {
  // CHECK-NEXT: [[X:%.+]] = torch.operator "onnx.Cast"(%arg0) {{.*}}to = 1 :
  // CHECK-NEXT: [[W:%.+]] = "qpipe.weight"() {{.*}}tensor<2x2xf32>
  // CHECK-NEXT: [[Y:%.+]] = torch.operator "onnx.MatMul"([[X]], [[W]]) {{.*}} -> !torch.vtensor<[1,2],f32>
  // CHECK-NEXT: [[HALF:%.+]] = torch.operator "onnx.Cast"([[Y]]) {{.*}}to = 10 :
  // CHECK-NEXT: return [[HALF]]
  %w = "qpipe.weight"() {key = "w", value = 0.5} : () -> !w loc("w")
  %y = torch.operator "onnx.MatMul"(%x, %w) {qpipe.names = ["y"]} : (!x, !w) -> !x loc("y")
  return %y : !x
}

// CHECK-LABEL: @a_model_without_float16_weights_stays(
func.func @a_model_without_float16_weights_stays(%x: !x) -> !x {
  // CHECK-NEXT: "onnx.Relu"(%arg0) {{.*}} -> !torch.vtensor<[1,2],f16>
  %y = torch.operator "onnx.Relu"(%x) {qpipe.names = ["y"]} : (!x) -> !x loc("y")
  return %y : !x
}
