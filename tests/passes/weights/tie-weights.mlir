// RUN: pyqpipe opt %s --passes tie-weights | filecheck %s

!ids = !torch.vtensor<[1],si64>
!table = !torch.vtensor<[3,2],f32>
!head = !torch.vtensor<[2,3],f32>
!rows = !torch.vtensor<[1,2],f32>
!logits = !torch.vtensor<[1,3],f32>

// CHECK-LABEL: @a_transposed_copy_is_stored_once(
func.func @a_transposed_copy_is_stored_once(%ids: !ids) -> !logits {
  // CHECK-NEXT: [[TABLE:%.+]] = "qpipe.weight"() {key = "table"
  // CHECK-NEXT: [[HEAD:%.+]] = torch.operator "onnx.Transpose"([[TABLE]])
  // CHECK-NEXT: [[ROWS:%.+]] = torch.operator "onnx.Gather"([[TABLE]], %arg0)
  // CHECK-NEXT: "onnx.MatMul"([[ROWS]], [[HEAD]])
  // CHECK: Notice: head: holds the values of table
  %table = "qpipe.weight"() {key = "table", value = [[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]]} : () -> !table loc("table")
  %head = "qpipe.weight"() {key = "head", value = [[1.0, 3.0, 5.0], [2.0, 4.0, 6.0]]} : () -> !head loc("head")
  %rows = torch.operator "onnx.Gather"(%table, %ids) {qpipe.names = ["rows"]} : (!table, !ids) -> !rows loc("rows")
  %y = torch.operator "onnx.MatMul"(%rows, %head) {qpipe.names = ["y"]} : (!rows, !head) -> !logits loc("y")
  return %y : !logits
}

// CHECK-LABEL: @one_other_value_keeps_both(
func.func @one_other_value_keeps_both(%ids: !ids) -> !logits {
  // CHECK: key = "head"
  // CHECK-NOT: Transpose
  %table = "qpipe.weight"() {key = "table", value = [[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]]} : () -> !table loc("table")
  %head = "qpipe.weight"() {key = "head", value = [[1.0, 3.0, 5.0], [2.0, 4.0, 7.0]]} : () -> !head loc("head")
  %rows = torch.operator "onnx.Gather"(%table, %ids) {qpipe.names = ["rows"]} : (!table, !ids) -> !rows loc("rows")
  %y = torch.operator "onnx.MatMul"(%rows, %head) {qpipe.names = ["y"]} : (!rows, !head) -> !logits loc("y")
  return %y : !logits
}
