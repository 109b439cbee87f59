// RUN: pyqpipe opt %s --passes fuse-attention | filecheck %s

!tokens_first = !torch.vtensor<[1,5,2,8],f32>
!codes = !torch.vtensor<[1,5,2,8],ui8>
!heads_first = !torch.vtensor<[1,2,5,8],f32>
!heads_first_codes = !torch.vtensor<[1,2,5,8],ui8>
!keys = !torch.vtensor<[1,2,8,5],f32>
!scores = !torch.vtensor<[1,2,5,5],f32>
!mask = !torch.vtensor<[5,5],f32>
!scalar = !torch.vtensor<[],f32>
#q = #qpipe.quant<"uint8", 0.5 : f32, 128>

// CHECK-LABEL: @transposes_scale_mask_and_quantize_are_taken_in(
func.func @transposes_scale_mask_and_quantize_are_taken_in(%q: !tokens_first, %k: !tokens_first, %v: !tokens_first, %mask: !mask) -> !codes {
  // CHECK-NOT: onnx.Transpose
  // CHECK: [[MASK:%.+]] = torch.operator "onnx.Unsqueeze"(%arg3, {{.*}}-> !torch.vtensor<[1,1,5,5],f32>
  // CHECK-NEXT: [[Y:%.+]] = "qpipe.attention"(%arg0, %arg1, %arg2, [[MASK]]) {epilogue = [#qpipe.step<"quantize"
  // CHECK-SAME: scale = 2.500000e-01 : f32, tokens_first = [true, true, true, true]
  // CHECK-NEXT: return [[Y]]
  %query = torch.operator "onnx.Transpose"(%q) {torch.onnx.perm = [0 : si64, 2 : si64, 1 : si64, 3 : si64]} : (!tokens_first) -> !heads_first
  %key = torch.operator "onnx.Transpose"(%k) {torch.onnx.perm = [0 : si64, 2 : si64, 3 : si64, 1 : si64]} : (!tokens_first) -> !keys
  %value = torch.operator "onnx.Transpose"(%v) {torch.onnx.perm = [0 : si64, 2 : si64, 1 : si64, 3 : si64]} : (!tokens_first) -> !heads_first
  %scores = torch.operator "onnx.MatMul"(%query, %key) : (!heads_first, !keys) -> !scores
  %four = torch.operator "onnx.Constant"() {torch.onnx.value = dense<4.0> : tensor<f32>} : () -> !scalar
  %scaled = torch.operator "onnx.Div"(%scores, %four) : (!scores, !scalar) -> !scores
  %masked = torch.operator "onnx.Add"(%mask, %scaled) : (!mask, !scores) -> !scores
  %weights = torch.operator "onnx.Softmax"(%masked) : (!scores) -> !scores
  %mixed = torch.operator "onnx.MatMul"(%weights, %value) : (!scores, !heads_first) -> !heads_first
  %codes = "qpipe.quantize"(%mixed) {quantization = #q} : (!heads_first) -> !heads_first_codes
  %y = torch.operator "onnx.Transpose"(%codes) {torch.onnx.perm = [0 : si64, 2 : si64, 1 : si64, 3 : si64]} : (!heads_first_codes) -> !codes
  return %y : !codes
}

// CHECK-LABEL: @a_scale_on_the_query(
func.func @a_scale_on_the_query(%q: !heads_first, %key: !keys, %value: !heads_first) -> !heads_first {
  // CHECK-NEXT: [[KEY:%.+]] = torch.operator "onnx.Transpose"(%arg1) {{.*}}-> !torch.vtensor<[1,2,5,8],f32>
  // CHECK-NEXT: "qpipe.attention"(%arg0, [[KEY]], %arg2) {epilogue = []
  // CHECK-SAME: scale = 5.000000e-01 : f32, tokens_first = [false, false, false, false]
  %half = torch.operator "onnx.Constant"() {torch.onnx.value = dense<0.5> : tensor<f32>} : () -> !scalar
  %query = torch.operator "onnx.Mul"(%half, %q) : (!scalar, !heads_first) -> !heads_first
  %scores = torch.operator "onnx.MatMul"(%query, %key) : (!heads_first, !keys) -> !scores
  %weights = torch.operator "onnx.Softmax"(%scores) : (!scores) -> !scores
  %y = torch.operator "onnx.MatMul"(%weights, %value) : (!scores, !heads_first) -> !heads_first
  return %y : !heads_first
}

// CHECK-LABEL: @a_softmax_over_the_queries_stays(
func.func @a_softmax_over_the_queries_stays(%query: !heads_first, %key: !keys, %value: !heads_first) -> !heads_first {
  // CHECK-NOT: qpipe.attention
  // CHECK: return
  %scores = torch.operator "onnx.MatMul"(%query, %key) : (!heads_first, !keys) -> !scores
  %weights = torch.operator "onnx.Softmax"(%scores) {torch.onnx.axis = 2 : si64} : (!scores) -> !scores
  %y = torch.operator "onnx.MatMul"(%weights, %value) : (!scores, !heads_first) -> !heads_first
  return %y : !heads_first
}

// CHECK-LABEL: @so_does_one_with_another_user(
func.func @so_does_one_with_another_user(%query: !heads_first, %key: !keys, %value: !heads_first) -> (!heads_first, !scores) {
  // CHECK-NOT: qpipe.attention
  // CHECK: return
  %scores = torch.operator "onnx.MatMul"(%query, %key) : (!heads_first, !keys) -> !scores
  %weights = torch.operator "onnx.Softmax"(%scores) : (!scores) -> !scores
  %y = torch.operator "onnx.MatMul"(%weights, %value) : (!scores, !heads_first) -> !heads_first
  return %y, %weights : !heads_first, !scores
}
