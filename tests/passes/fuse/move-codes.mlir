// RUN: pyqpipe opt %s --passes move-codes | filecheck %s

!half = !torch.vtensor<[1,4],f32>
!whole = !torch.vtensor<[2,4],f32>
!turned = !torch.vtensor<[4,2],f32>
!turned_codes = !torch.vtensor<[4,2],ui8>
!half_codes = !torch.vtensor<[1,4],ui8>
!index = !torch.vtensor<[1],si64>
#q = #qpipe.quant<"uint8", 0.5 : f32, 10>

// CHECK-LABEL: @above_a_transpose_and_a_concat(
func.func @above_a_transpose_and_a_concat(%a: !half, %b: !half) -> !turned_codes {
  // CHECK-NEXT: [[A:%.+]] = "qpipe.quantize"(%arg0)
  // CHECK-NEXT: [[B:%.+]] = "qpipe.quantize"(%arg1)
  // CHECK-NEXT: [[BOTH:%.+]] = torch.operator "onnx.Concat"([[A]], [[B]])
  // CHECK-NEXT: [[TURNED:%.+]] = torch.operator "onnx.Transpose"([[BOTH]])
  // CHECK-NEXT: return [[TURNED]]
  %both = torch.operator "onnx.Concat"(%a, %b) {torch.onnx.axis = 0 : si64} : (!half, !half) -> !whole
  %turned = torch.operator "onnx.Transpose"(%both) : (!whole) -> !turned
  %codes = "qpipe.quantize"(%turned) {quantization = #q} : (!turned) -> !turned_codes
  return %codes : !turned_codes
}

// CHECK-LABEL: @not_above_an_op_with_another_user(
func.func @not_above_an_op_with_another_user(%x: !whole) -> (!turned_codes, !turned) {
  // CHECK-NEXT: [[TURNED:%.+]] = torch.operator "onnx.Transpose"(%arg0)
  // CHECK-NEXT: "qpipe.quantize"([[TURNED]])
  %turned = torch.operator "onnx.Transpose"(%x) : (!whole) -> !turned
  %codes = "qpipe.quantize"(%turned) {quantization = #q} : (!turned) -> !turned_codes
  return %codes, %turned : !turned_codes, !turned
}

// CHECK-LABEL: @not_above_a_slice_whose_input_is_larger(
func.func @not_above_a_slice_whose_input_is_larger(%x: !whole) -> !half_codes {
  // CHECK: [[ROW:%.+]] = torch.operator "onnx.Slice"(%arg0,
  // CHECK-NEXT: "qpipe.quantize"([[ROW]])
  %start = torch.operator "onnx.Constant"() {torch.onnx.value = dense<0> : tensor<1xsi64>} : () -> !index
  %end = torch.operator "onnx.Constant"() {torch.onnx.value = dense<1> : tensor<1xsi64>} : () -> !index
  %row = torch.operator "onnx.Slice"(%x, %start, %end) : (!whole, !index, !index) -> !half
  %codes = "qpipe.quantize"(%row) {quantization = #q} : (!half) -> !half_codes
  return %codes : !half_codes
}

// CHECK-LABEL: @a_constant_becomes_codes(
func.func @a_constant_becomes_codes() -> !half_codes {
  // CHECK-NEXT: [[CODES:%.+]] = "qpipe.weight"{{.*}}dense<{{..}}0, 10, 12, 255{{..}}> : tensor<1x4xui8>
  // CHECK-NEXT: return [[CODES]]
  %w = "qpipe.weight"() {key = "w", value = [-9.0, 0.25, 0.75, 500.0]} : () -> !half
  %codes = "qpipe.quantize"(%w) {quantization = #q} : (!half) -> !half_codes
  return %codes : !half_codes
}
