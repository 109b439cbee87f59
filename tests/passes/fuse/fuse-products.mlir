// RUN: pyqpipe opt %s --passes fuse-products | filecheck %s

!codes = !torch.vtensor<[2,4,4],ui8>
!floats = !torch.vtensor<[2,4,4],f32>
!matrix_codes = !torch.vtensor<[4,4],ui8>
!matrix = !torch.vtensor<[4,4],f32>
!wide_codes = !torch.vtensor<[2,4,4],si16>
#left = #qpipe.quant<"uint8", 0.5 : f32, 1>
#right = #qpipe.quant<"uint8", 0.25 : f32, 2>
#wide = #qpipe.quant<"int16", 0.25 : f32, 0>

// CHECK-LABEL: @with_an_activation_and_a_quantize(
func.func @with_an_activation_and_a_quantize(%a: !codes, %b: !codes) -> !codes {
  // CHECK-NEXT: [[Y:%.+]] = "qpipe.batch_matmul"(%arg0, %arg1)
  // CHECK-SAME: epilogue = [#qpipe.step<"tanh", [], unit>, #qpipe.step<"quantize"
  // CHECK-SAME: left_quantization = #qpipe.quant<"uint8", 5.0{{.*}}right_quantization = #qpipe.quant<"uint8", 2.5
  // CHECK-NEXT: return [[Y]]
  %left = "qpipe.dequantize"(%a) {quantization = #left} : (!codes) -> !floats
  %right = "qpipe.dequantize"(%b) {quantization = #right} : (!codes) -> !floats
  %product = torch.operator "onnx.MatMul"(%left, %right) : (!floats, !floats) -> !floats
  %y = torch.operator "onnx.Tanh"(%product) : (!floats) -> !floats
  %codes = "qpipe.quantize"(%y) {quantization = #left} : (!floats) -> !codes
  return %codes : !codes
}

// CHECK-LABEL: @a_float_operand_stays(
func.func @a_float_operand_stays(%a: !codes, %right: !floats) -> !floats {
  // CHECK: "onnx.MatMul"
  // CHECK-NOT: Notice
  %left = "qpipe.dequantize"(%a) {quantization = #left} : (!codes) -> !floats
  %product = torch.operator "onnx.MatMul"(%left, %right) : (!floats, !floats) -> !floats
  return %product : !floats
}

// CHECK-LABEL: @a_broadcast_is_reported(
func.func @a_broadcast_is_reported(%a: !codes, %b: !matrix_codes) -> !floats {
  // CHECK: "onnx.MatMul"
  // CHECK: Notice: scores: {{.*}} multiplies in float: one of its operands is broadcast
  %left = "qpipe.dequantize"(%a) {quantization = #left} : (!codes) -> !floats
  %right = "qpipe.dequantize"(%b) {quantization = #right} : (!matrix_codes) -> !matrix
  %product = torch.operator "onnx.MatMul"(%left, %right) : (!floats, !matrix) -> !floats loc("scores")
  return %product : !floats
}

// CHECK-LABEL: @so_are_wide_codes(
func.func @so_are_wide_codes(%a: !codes, %b: !wide_codes) -> !floats {
  // CHECK: "onnx.MatMul"
  // CHECK: Notice: scores: {{.*}} needs 8-bit input
  %left = "qpipe.dequantize"(%a) {quantization = #left} : (!codes) -> !floats
  %right = "qpipe.dequantize"(%b) {quantization = #wide} : (!wide_codes) -> !floats
  %product = torch.operator "onnx.MatMul"(%left, %right) : (!floats, !floats) -> !floats loc("scores")
  return %product : !floats
}
