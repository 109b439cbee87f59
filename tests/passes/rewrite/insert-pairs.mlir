// RUN: pyqpipe opt %s --passes insert-pairs | filecheck %s

!rows = !torch.vtensor<[?,3,2],f32>
!weight = !torch.vtensor<[2,2],f32>
#fine = #qpipe.quant<"uint8", 0.25 : f32, 0>
#coarse = #qpipe.quant<"int8", 0.5 : f32, 0>

// CHECK-LABEL: @an_operand_is_quantized_for_its_node_alone(
func.func @an_operand_is_quantized_for_its_node_alone(%x: !rows loc("x")) -> !rows attributes {qpipe.groups = {fine = #fine}} {
  // CHECK: [[CODES:%.+]] = "qpipe.quantize"(%arg0) {qpipe.names = ["x.codes"], quantization = #qpipe.quant<"uint8", 2.5
  // CHECK-NEXT: [[FAKE:%.+]] = "qpipe.dequantize"([[CODES]]) {qpipe.names = ["x.rounded"]
  // CHECK-NEXT: [[Y:%.+]] = torch.operator "onnx.MatMul"([[FAKE]], {{%.+}}) :
  // CHECK-NEXT: "onnx.Add"([[Y]], %arg0)
  %w = "qpipe.weight"() {key = "w", value = 1.0} : () -> !weight
  %y = torch.operator "onnx.MatMul"(%x, %w) {qpipe.operands = ["fine", unit]} : (!rows, !weight) -> !rows
  %sum = torch.operator "onnx.Add"(%y, %x) : (!rows, !rows) -> !rows
  return %sum : !rows
}

// CHECK-LABEL: @a_result_is_quantized_for_all_users(
func.func @a_result_is_quantized_for_all_users(%x: !rows) -> (!rows, !rows) attributes {qpipe.groups = {coarse = #coarse}} {
  // CHECK-NEXT: [[Y:%.+]] = torch.operator "onnx.Relu"(%arg0) :
  // CHECK-NEXT: [[CODES:%.+]] = "qpipe.quantize"([[Y]]) {{.*}}-> !torch.vtensor<[?,3,2],si8>
  // CHECK-NEXT: [[FAKE:%.+]] = "qpipe.dequantize"([[CODES]])
  // CHECK-NEXT: [[NEGATED:%.+]] = torch.operator "onnx.Neg"([[FAKE]])
  // CHECK-NEXT: return [[FAKE]], [[NEGATED]]
  %y = torch.operator "onnx.Relu"(%x) {qpipe.result = "coarse"} : (!rows) -> !rows
  %negated = torch.operator "onnx.Neg"(%y) : (!rows) -> !rows
  return %y, %negated : !rows, !rows
}

// CHECK-LABEL: @a_run_time_scale_for_each_row(
func.func @a_run_time_scale_for_each_row(%x: !rows) -> !rows {
  // CHECK: [[Q:%.+]]:3 = "qpipe.dynamic_quantize"(%arg0) {{.*}}ui8>, !torch.vtensor<[?,3],f32>, !torch.vtensor<[?,3],ui8>)
  // CHECK-NEXT: [[FAKE:%.+]] = "qpipe.dynamic_dequantize"([[Q]]#0, [[Q]]#1, [[Q]]#2)
  // CHECK-NEXT: "onnx.MatMul"([[FAKE]], {{%.+}}) :
  %w = "qpipe.weight"() {key = "w", value = 1.0} : () -> !weight
  %y = torch.operator "onnx.MatMul"(%x, %w) {qpipe.dynamic = 2} : (!rows, !weight) -> !rows
  return %y : !rows
}

// CHECK-LABEL: @blocks_need_an_integer_weight(
func.func @blocks_need_an_integer_weight(%x: !rows) -> !rows {
  // CHECK: [[FAKE:%.+]] = "qpipe.round_blocks"(%arg0) {block = 32
  // CHECK-NEXT: [[Y:%.+]] = torch.operator "onnx.MatMul"([[FAKE]], {{%.+}}) :
  // CHECK-NEXT: "onnx.MatMul"([[Y]], {{%.+}}) {qpipe.skip = "its weight is not signed integers
  %codes = "qpipe.weight"() {key = "codes", value = 3} : () -> !torch.vtensor<[2,2],si8>
  %scale = "qpipe.weight"() {key = "scale", value = 0.5} : () -> !torch.vtensor<[1,2],f32>
  %w = "qpipe.constexpr_affine_dequantize"(%codes, %scale) {block = [0, 1], operandSegmentSizes = array<i32: 1, 1, 0, 0>} : (!torch.vtensor<[2,2],si8>, !torch.vtensor<[1,2],f32>) -> !weight
  %floats = "qpipe.weight"() {key = "floats", value = 1.0} : () -> !weight
  %y = torch.operator "onnx.MatMul"(%x, %w) {qpipe.blocks = true} : (!rows, !weight) -> !rows
  %z = torch.operator "onnx.MatMul"(%y, %floats) {qpipe.blocks = true} : (!rows, !weight) -> !rows
  return %z : !rows
}
