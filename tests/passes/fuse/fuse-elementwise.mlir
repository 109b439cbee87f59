// RUN: pyqpipe opt %s --passes fuse-elementwise | filecheck %s

!codes = !torch.vtensor<[1,2,4,4],ui8>
!image = !torch.vtensor<[1,2,4,4],f32>
!channels = !torch.vtensor<[2,1,1],f32>
#in = #qpipe.quant<"uint8", 0.5 : f32, 128>
#other = #qpipe.quant<"uint8", 0.125 : f32, 0>
#out = #qpipe.quant<"uint8", 0.25 : f32, 100>

// CHECK-LABEL: @a_requantize(
func.func @a_requantize(%codes: !codes) -> !codes {
  // CHECK-NEXT: [[Y:%.+]] = "qpipe.elementwise"(%arg0) {epilogue = [#qpipe.step<"quantize", [], #qpipe.quant<"uint8", 2.5
  // CHECK-SAME: quantization = #qpipe.quant<"uint8", 5.0
  // CHECK-NEXT: return [[Y]]
  %x = "qpipe.dequantize"(%codes) {quantization = #in} : (!codes) -> !image
  %y = "qpipe.quantize"(%x) {quantization = #out} : (!image) -> !codes
  return %y : !codes
}

// CHECK-LABEL: @an_add_and_an_activation(
func.func @an_add_and_an_activation(%a: !codes, %b: !codes) -> !codes {
  // CHECK-NEXT: [[Y:%.+]] = "qpipe.elementwise"(%arg0, %arg1)
  // CHECK-SAME: "add_residual", [], #qpipe.quant<"uint8", 1.25{{.*}}"sigmoid"{{.*}}"quantize"
  // CHECK-NEXT: return [[Y]]
  %0 = "qpipe.dequantize"(%a) {quantization = #in} : (!codes) -> !image
  %1 = "qpipe.dequantize"(%b) {quantization = #other} : (!codes) -> !image
  %2 = torch.operator "onnx.Add"(%0, %1) : (!image, !image) -> !image
  %3 = torch.operator "onnx.Sigmoid"(%2) : (!image) -> !image
  %y = "qpipe.quantize"(%3) {quantization = #out} : (!image) -> !codes
  return %y : !codes
}

// CHECK-LABEL: @a_vector_needs_the_channels_last(
func.func @a_vector_needs_the_channels_last(%codes: !codes) -> !codes {
  // CHECK-NEXT: [[FACTORS:%.+]] = "qpipe.weight"{{.*}}dense<[2.000000e+00, 3.000000e+00]> : tensor<2xf32>
  // CHECK-NEXT: [[X:%.+]] = torch.operator "onnx.Transpose"(%arg0) {{.*}}-> !torch.vtensor<[1,4,4,2],ui8>
  // CHECK-NEXT: [[Y:%.+]] = "qpipe.elementwise"([[X]], [[FACTORS]]) {epilogue = [#qpipe.step<"mul"
  // CHECK-NEXT: "onnx.Transpose"([[Y]])
  %x = "qpipe.dequantize"(%codes) {quantization = #in} : (!codes) -> !image
  %factors = "qpipe.weight"() {key = "factors", value = [[[2.0]], [[3.0]]]} : () -> !channels
  %0 = torch.operator "onnx.Mul"(%x, %factors) : (!image, !channels) -> !image
  %y = "qpipe.quantize"(%0) {quantization = #out} : (!image) -> !codes
  return %y : !codes
}

// CHECK-LABEL: @what_ends_in_floats_stays(
func.func @what_ends_in_floats_stays(%codes: !codes) -> !image {
  // CHECK-NEXT: "qpipe.dequantize"
  // CHECK-NEXT: "onnx.Sigmoid"
  %x = "qpipe.dequantize"(%codes) {quantization = #in} : (!codes) -> !image
  %y = torch.operator "onnx.Sigmoid"(%x) : (!image) -> !image
  return %y : !image
}
