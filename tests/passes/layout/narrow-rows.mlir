// RUN: pyqpipe opt %s --passes narrow-rows | filecheck %s

!tokens = !torch.vtensor<[2,5,8],f32>
!token = !torch.vtensor<[2,8],f32>
!heads = !torch.vtensor<[2,5,2,4],f32>
!keys = !torch.vtensor<[2,1,1,5],f32>
!mask = !torch.vtensor<[2,1,5,5],f32>
!place = !torch.vtensor<[],si64>
!three = !torch.vtensor<[3],si64>
!four = !torch.vtensor<[4],si64>

// CHECK-LABEL: @back_to_the_query(
func.func @back_to_the_query(%x: !heads, %residual: !tokens) -> !token {
  // CHECK: [[QUERY:%.+]] = torch.operator "onnx.Gather"(%arg0, {{.*}} -> !torch.vtensor<[2,1,2,4],f32>
  // CHECK: "qpipe.attention"([[QUERY]], %arg0, %arg0){{.*}} -> !torch.vtensor<[2,1,2,4],f32>
  // CHECK: "onnx.Add"{{.*}} -> !torch.vtensor<[2,1,8],f32>
  // CHECK: dense<0> : tensor<si64>
  %0 = "qpipe.attention"(%x, %x, %x) {operandSegmentSizes = array<i32: 1, 1, 1, 0>, scale = 1.0 : f32, tokens_first = [true, true, true, true], epilogue = []} : (!heads, !heads, !heads) -> !heads
  %shape = torch.operator "onnx.Constant"() {torch.onnx.value = dense<[2, 5, 8]> : tensor<3xsi64>} : () -> !three
  %1 = torch.operator "onnx.Reshape"(%0, %shape) : (!heads, !three) -> !tokens
  %2 = torch.operator "onnx.Add"(%1, %residual) : (!tokens, !tokens) -> !tokens
  %place = torch.operator "onnx.Constant"() {torch.onnx.value = dense<3> : tensor<si64>} : () -> !place
  %y = torch.operator "onnx.Gather"(%2, %place) {torch.onnx.axis = 1 : si64} : (!tokens, !place) -> !token
  return %y : !token
}

// CHECK-LABEL: @not_where_all_rows_are_read_too(
func.func @not_where_all_rows_are_read_too(%x: !tokens) -> (!token, !tokens) {
  // CHECK: "onnx.Tanh"(%arg0){{.*}} -> !torch.vtensor<[2,5,8],f32>
  %0 = torch.operator "onnx.Tanh"(%x) : (!tokens) -> !tokens
  %place = torch.operator "onnx.Constant"() {torch.onnx.value = dense<0> : tensor<si64>} : () -> !place
  %y = torch.operator "onnx.Gather"(%0, %place) {torch.onnx.axis = 1 : si64} : (!tokens, !place) -> !token
  return %y, %0 : !token, !tokens
}

// CHECK-LABEL: @a_mask_of_equal_rows(
func.func @a_mask_of_equal_rows(%x: !heads, %padding: !keys) -> !heads {
  // CHECK: [[MASK:%.+]] = torch.operator "onnx.Expand"(%arg1, {{.*}} -> !torch.vtensor<[2,1,1,5],f32>
  // CHECK: "qpipe.attention"(%arg0, %arg0, %arg0, [[MASK]])
  %shape = torch.operator "onnx.Constant"() {torch.onnx.value = dense<[2, 1, 5, 5]> : tensor<4xsi64>} : () -> !four
  %mask = torch.operator "onnx.Expand"(%padding, %shape) : (!keys, !four) -> !mask
  %y = "qpipe.attention"(%x, %x, %x, %mask) {operandSegmentSizes = array<i32: 1, 1, 1, 1>, scale = 1.0 : f32, tokens_first = [true, true, true, true], epilogue = []} : (!heads, !heads, !heads, !mask) -> !heads
  return %y : !heads
}
