// RUN: pyqpipe opt %s --passes 'add-generation{cache=int8 by_address}' | filecheck %s

!ids = !torch.vtensor<[1,?],si64>
!rows = !torch.vtensor<[1,?,8],f32>
!table = !torch.vtensor<[5,8],f32>

// CHECK-LABEL: @feed(
// CHECK-SAME: %arg0: !torch.vtensor<[1,?],si32>, %arg1: !torch.vtensor<[1,?],si32>, %arg2: !torch.vtensor<[?],si32>
// CHECK-SAME: %arg3: !torch.vtensor<[?,2,2,8],si8>
// CHECK: [[X:%.+]] = torch.operator "onnx.Gather"({{.*}}, %arg1) {checked = true
// CHECK: [[MIXED:%.+]]:2 = "qpipe.causal_attention"([[X]], [[X]], [[X]], %arg1, %arg3)
// CHECK-NEXT: [[ROWS:%.+]] = torch.operator "onnx.Gather"([[MIXED]]#0, %arg2)
// CHECK-NEXT: [[RESIDUAL:%.+]] = torch.operator "onnx.Gather"([[X]], %arg2)
// CHECK-NEXT: [[SUM:%.+]] = torch.operator "onnx.Add"([[RESIDUAL]], [[ROWS]])
// CHECK-NEXT: return [[SUM]], [[MIXED]]#1
// CHECK-LABEL: @step(
// CHECK-SAME: %arg2: !torch.vtensor<[128,2,2,8],si8>) -> (!torch.vtensor<[1,1,8],f32>, !torch.vtensor<[128,2,2,8],si8>)
func.func @one_layer(%ids: !ids) -> !rows {
  %places = torch.operator "onnx.Abs"(%ids) {qpipe.names = ["position_ids"]} : (!ids) -> !ids
  %table = "qpipe.weight"() {key = "table", value = 1.0} : () -> !table
  %x = torch.operator "onnx.Gather"(%table, %places) : (!table, !ids) -> !rows
  %mixed = "qpipe.causal_attention"(%x, %x, %x) {heads = 2, scale = 0.5 : f32, window = 0, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0>, resultSegmentSizes = array<i32: 1, 0>} : (!rows, !rows, !rows) -> !rows
  %y = torch.operator "onnx.Add"(%x, %mixed) : (!rows, !rows) -> !rows
  return %y : !rows
}
