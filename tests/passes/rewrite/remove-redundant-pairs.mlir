// RUN: pyqpipe opt %s --passes remove-redundant-pairs | filecheck %s

!floats = !torch.vtensor<[4],f32>
!codes = !torch.vtensor<[4],ui8>
!scale = !torch.vtensor<[],f32>
!zero_point = !torch.vtensor<[],ui8>
#half = #qpipe.quant<"uint8", 0.5 : f32, 0>
#quarter = #qpipe.quant<"uint8", 0.25 : f32, 0>
#shifted = #qpipe.quant<"uint8", 0.5 : f32, 1>

// CHECK-LABEL: @equal_parameters_give_back_the_codes(
func.func @equal_parameters_give_back_the_codes(%codes: !codes) -> !codes {
  // CHECK-NEXT: return %arg0
  %floats = "qpipe.dequantize"(%codes) {quantization = #half} : (!codes) -> !floats
  %again = "qpipe.quantize"(%floats) {quantization = #half} : (!floats) -> !codes
  return %again : !codes
}

// CHECK-LABEL: @another_scale_or_zero_point_stays(
func.func @another_scale_or_zero_point_stays(%codes: !codes) -> (!codes, !codes) {
  // CHECK-NEXT: [[FLOATS:%.+]] = "qpipe.dequantize"(%arg0)
  // CHECK-NEXT: [[FINER:%.+]] = "qpipe.quantize"([[FLOATS]])
  // CHECK-NEXT: [[SHIFTED:%.+]] = "qpipe.quantize"([[FLOATS]])
  // CHECK-NEXT: return [[FINER]], [[SHIFTED]]
  %floats = "qpipe.dequantize"(%codes) {quantization = #half} : (!codes) -> !floats
  %finer = "qpipe.quantize"(%floats) {quantization = #quarter} : (!floats) -> !codes
  %shifted = "qpipe.quantize"(%floats) {quantization = #shifted} : (!floats) -> !codes
  return %finer, %shifted : !codes, !codes
}

// CHECK-LABEL: @equal_fake_quantizations_become_one(
func.func @equal_fake_quantizations_become_one(%x: !floats) -> (!floats, !floats) {
  // CHECK-NEXT: [[CODES:%.+]] = "qpipe.quantize"(%arg0)
  // CHECK-NEXT: [[FLOATS:%.+]] = "qpipe.dequantize"([[CODES]])
  // CHECK-NEXT: return [[FLOATS]], [[FLOATS]]
  %0 = "qpipe.quantize"(%x) {quantization = #half} : (!floats) -> !codes
  %1 = "qpipe.dequantize"(%0) {quantization = #half} : (!codes) -> !floats
  %2 = "qpipe.quantize"(%x) {quantization = #half} : (!floats) -> !codes
  %3 = "qpipe.dequantize"(%2) {quantization = #half} : (!codes) -> !floats
  return %1, %3 : !floats, !floats
}

// CHECK-LABEL: @so_do_those_with_run_time_scales(
func.func @so_do_those_with_run_time_scales(%x: !floats) -> (!floats, !floats) {
  // CHECK-NEXT: [[Q:%.+]]:3 = "qpipe.dynamic_quantize"(%arg0)
  // CHECK-NEXT: [[FLOATS:%.+]] = "qpipe.dynamic_dequantize"([[Q]]#0, [[Q]]#1, [[Q]]#2)
  // CHECK-NEXT: return [[FLOATS]], [[FLOATS]]
  %c0, %s0, %z0 = "qpipe.dynamic_quantize"(%x) : (!floats) -> (!codes, !scale, !zero_point)
  %0 = "qpipe.dynamic_dequantize"(%c0, %s0, %z0) : (!codes, !scale, !zero_point) -> !floats
  %c1, %s1, %z1 = "qpipe.dynamic_quantize"(%x) : (!floats) -> (!codes, !scale, !zero_point)
  %1 = "qpipe.dynamic_dequantize"(%c1, %s1, %z1) : (!codes, !scale, !zero_point) -> !floats
  return %0, %1 : !floats, !floats
}
