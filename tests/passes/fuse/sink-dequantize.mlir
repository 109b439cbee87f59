// RUN: pyqpipe opt %s --passes sink-dequantize | filecheck %s

!codes = !torch.vtensor<[2,4],ui8>
!floats = !torch.vtensor<[2,4],f32>
!turned = !torch.vtensor<[4,2],f32>
!both = !torch.vtensor<[4,4],f32>
!pads = !torch.vtensor<[4],si64>
!scalar = !torch.vtensor<[],f32>
!zero_point = !torch.vtensor<[],ui8>
!row_scales = !torch.vtensor<[2],f32>
!row_zero_points = !torch.vtensor<[2],ui8>
#q = #qpipe.quant<"uint8", 0.5 : f32, 7>
#other = #qpipe.quant<"uint8", 0.25 : f32, 7>

// CHECK-LABEL: @below_a_transpose(
func.func @below_a_transpose(%codes: !codes) -> !turned {
  // CHECK-NEXT: [[TURNED:%.+]] = torch.operator "onnx.Transpose"(%arg0) {{.*}}-> !torch.vtensor<[4,2],ui8>
  // CHECK-NEXT: [[Y:%.+]] = "qpipe.dequantize"([[TURNED]])
  // CHECK-NEXT: return [[Y]]
  %x = "qpipe.dequantize"(%codes) {quantization = #q} : (!codes) -> !floats
  %y = torch.operator "onnx.Transpose"(%x) : (!floats) -> !turned
  return %y : !turned
}

// CHECK-LABEL: @a_pad_fills_with_the_zero_point(
func.func @a_pad_fills_with_the_zero_point(%codes: !codes) -> !both {
  // CHECK: [[FILLER:%.+]] = torch.operator "onnx.Constant"() {torch.onnx.value = dense<7> : tensor<ui8>}
  // CHECK-NEXT: [[PADDED:%.+]] = torch.operator "onnx.Pad"(%arg0, {{%.+}}, [[FILLER]])
  // CHECK-NEXT: "qpipe.dequantize"([[PADDED]])
  %x = "qpipe.dequantize"(%codes) {quantization = #q} : (!codes) -> !floats
  %pads = torch.operator "onnx.Constant"() {torch.onnx.value = dense<[1, 0, 1, 0]> : tensor<4xsi64>} : () -> !pads
  %y = torch.operator "onnx.Pad"(%x, %pads) : (!floats, !pads) -> !both
  return %y : !both
}

// CHECK-LABEL: @not_below_a_pad_with_another_value(
func.func @not_below_a_pad_with_another_value(%codes: !codes) -> !both {
  // CHECK-NEXT: [[X:%.+]] = "qpipe.dequantize"(%arg0)
  // CHECK: "onnx.Pad"([[X]],
  %x = "qpipe.dequantize"(%codes) {quantization = #q} : (!codes) -> !floats
  %pads = torch.operator "onnx.Constant"() {torch.onnx.value = dense<[1, 0, 1, 0]> : tensor<4xsi64>} : () -> !pads
  %one = torch.operator "onnx.Constant"() {torch.onnx.value = dense<1.0> : tensor<f32>} : () -> !scalar
  %y = torch.operator "onnx.Pad"(%x, %pads, %one) : (!floats, !pads, !scalar) -> !both
  return %y : !both
}

// CHECK-LABEL: @below_a_concat_of_equal_parameters(
func.func @below_a_concat_of_equal_parameters(%a: !codes, %b: !codes) -> !both {
  // CHECK-NEXT: [[BOTH:%.+]] = torch.operator "onnx.Concat"(%arg0, %arg1)
  // CHECK-NEXT: "qpipe.dequantize"([[BOTH]])
  %0 = "qpipe.dequantize"(%a) {quantization = #q} : (!codes) -> !floats
  %1 = "qpipe.dequantize"(%b) {quantization = #q} : (!codes) -> !floats
  %y = torch.operator "onnx.Concat"(%0, %1) {torch.onnx.axis = 0 : si64} : (!floats, !floats) -> !both
  return %y : !both
}

// CHECK-LABEL: @not_below_a_concat_of_different_ones(
func.func @not_below_a_concat_of_different_ones(%a: !codes, %b: !codes) -> !both {
  // CHECK: "onnx.Concat"{{.*}}-> !torch.vtensor<[4,4],f32>
  %0 = "qpipe.dequantize"(%a) {quantization = #q} : (!codes) -> !floats
  %1 = "qpipe.dequantize"(%b) {quantization = #other} : (!codes) -> !floats
  %y = torch.operator "onnx.Concat"(%0, %1) {torch.onnx.axis = 0 : si64} : (!floats, !floats) -> !both
  return %y : !both
}

// CHECK-LABEL: @one_run_time_scale_passes(
func.func @one_run_time_scale_passes(%codes: !codes, %scale: !scalar, %zero_point: !zero_point) -> !turned {
  // CHECK-NEXT: [[TURNED:%.+]] = torch.operator "onnx.Transpose"(%arg0)
  // CHECK-NEXT: "qpipe.dynamic_dequantize"([[TURNED]], %arg1, %arg2)
  %x = "qpipe.dynamic_dequantize"(%codes, %scale, %zero_point) : (!codes, !scalar, !zero_point) -> !floats
  %y = torch.operator "onnx.Transpose"(%x) : (!floats) -> !turned
  return %y : !turned
}

// CHECK-LABEL: @one_for_each_row_does_not(
func.func @one_for_each_row_does_not(%codes: !codes, %scale: !row_scales, %zero_point: !row_zero_points) -> !turned {
  // CHECK-NEXT: [[X:%.+]] = "qpipe.dynamic_dequantize"(%arg0,
  // CHECK-NEXT: "onnx.Transpose"([[X]])
  %x = "qpipe.dynamic_dequantize"(%codes, %scale, %zero_point) : (!codes, !row_scales, !row_zero_points) -> !floats
  %y = torch.operator "onnx.Transpose"(%x) : (!floats) -> !turned
  return %y : !turned
}
