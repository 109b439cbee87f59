// RUN: pyqpipe opt %s --passes fuse-gather | filecheck %s

!table = !torch.vtensor<[3,2],f32>
!table_codes = !torch.vtensor<[3,2],si8>
!row_scales = !torch.vtensor<[3,1],f32>
!indices = !torch.vtensor<[?],si64>
!rows = !torch.vtensor<[?,2],f32>
!columns = !torch.vtensor<[3,?],f32>

// CHECK-LABEL: @rows_of_a_compressed_table(
func.func @rows_of_a_compressed_table(%indices: !indices) -> !rows {
  // CHECK: [[TABLE:%.+]] = "qpipe.constexpr_affine_dequantize"
  // CHECK-NEXT: [[ROWS:%.+]] = "qpipe.gather"([[TABLE]], %arg0)
  // CHECK-NEXT: return [[ROWS]]
  %codes = "qpipe.weight"() {key = "codes", value = [[1, 2], [3, 4], [5, 6]]} : () -> !table_codes
  %scale = "qpipe.weight"() {key = "scale", value = 0.5} : () -> !row_scales
  %table = "qpipe.constexpr_affine_dequantize"(%codes, %scale) {block = [1, 0], operandSegmentSizes = array<i32: 1, 1, 0, 0>} : (!table_codes, !row_scales) -> !table
  %rows = torch.operator "onnx.Gather"(%table, %indices) : (!table, !indices) -> !rows
  return %rows : !rows
}

// CHECK-LABEL: @columns_stay(
func.func @columns_stay(%indices: !indices) -> !columns {
  // CHECK-NOT: qpipe.gather
  // CHECK: "onnx.Gather"
  %codes = "qpipe.weight"() {key = "codes", value = [[1, 2], [3, 4], [5, 6]]} : () -> !table_codes
  %scale = "qpipe.weight"() {key = "scale", value = 0.5} : () -> !row_scales
  %table = "qpipe.constexpr_affine_dequantize"(%codes, %scale) {block = [1, 0], operandSegmentSizes = array<i32: 1, 1, 0, 0>} : (!table_codes, !row_scales) -> !table
  %columns = torch.operator "onnx.Gather"(%table, %indices) {torch.onnx.axis = 1 : si64} : (!table, !indices) -> !columns
  return %columns : !columns
}

// CHECK-LABEL: @a_float_table_stays(
func.func @a_float_table_stays(%indices: !indices) -> !rows {
  // CHECK-NOT: qpipe.gather
  // CHECK: "onnx.Gather"
  %table = "qpipe.weight"() {key = "table", value = 1.5} : () -> !table
  %rows = torch.operator "onnx.Gather"(%table, %indices) : (!table, !indices) -> !rows
  return %rows : !rows
}
