// RUN: pyqpipe opt %s --passes cancel-transposes | filecheck %s

!last = !torch.vtensor<[1,5,6,4],f32>
!first = !torch.vtensor<[1,4,5,6],f32>
!first_codes = !torch.vtensor<[1,4,5,6],ui8>
!first_half = !torch.vtensor<[1,2,5,6],f32>
!first_twice = !torch.vtensor<[1,8,5,6],f32>
!last_codes = !torch.vtensor<[1,5,6,4],ui8>
!channels = !torch.vtensor<[4,1,1],f32>
!means = !torch.vtensor<[1,4],f32>
!pair = !torch.vtensor<[2],si64>
!scales = !torch.vtensor<[1],f32>
!zero_points = !torch.vtensor<[1],ui8>
#q = #qpipe.quant<"uint8", 0.5 : f32, 128>

// CHECK-LABEL: @across_elementwise_ops(
func.func @across_elementwise_ops(%x: !last) -> !last_codes {
  // CHECK-NEXT: [[OFFSETS:%.+]] = "qpipe.weight"{{.*}}-> !torch.vtensor<[1,1,1,4],f32>
  // CHECK-NEXT: [[DIFFERENCE:%.+]] = torch.operator "onnx.Sub"(%arg0, [[OFFSETS]])
  // CHECK-NEXT: [[CODES:%.+]] = "qpipe.quantize"([[DIFFERENCE]])
  // CHECK-NEXT: return [[CODES]]
  %0 = torch.operator "onnx.Transpose"(%x) {torch.onnx.perm = [0 : si64, 3 : si64, 1 : si64, 2 : si64]} : (!last) -> !first
  %offsets = "qpipe.weight"() {key = "offsets", value = 1.0} : () -> !channels
  %1 = torch.operator "onnx.Sub"(%0, %offsets) : (!first, !channels) -> !first
  %2 = "qpipe.quantize"(%1) {quantization = #q} : (!first) -> !first_codes
  %y = torch.operator "onnx.Transpose"(%2) {torch.onnx.perm = [0 : si64, 2 : si64, 3 : si64, 1 : si64]} : (!first_codes) -> !last_codes
  return %y : !last_codes
}

// CHECK-LABEL: @not_where_another_tensor_would_be_copied(
func.func @not_where_another_tensor_would_be_copied(%x: !last, %other: !first) -> !first {
  // CHECK-NEXT: [[X:%.+]] = torch.operator "onnx.Transpose"(%arg0)
  // CHECK-NEXT: "onnx.Add"([[X]], %arg1)
  %0 = torch.operator "onnx.Transpose"(%x) {torch.onnx.perm = [0 : si64, 3 : si64, 1 : si64, 2 : si64]} : (!last) -> !first
  %y = torch.operator "onnx.Add"(%0, %other) : (!first, !first) -> !first
  return %y : !first
}

// CHECK-LABEL: @a_concat_takes_another_axis(
func.func @a_concat_takes_another_axis(%a: !last, %b: !last) -> !first_twice {
  // CHECK-NEXT: [[BOTH:%.+]] = torch.operator "onnx.Concat"(%arg0, %arg1) {torch.onnx.axis = 3 : si64}
  // CHECK-NEXT: "onnx.Transpose"([[BOTH]])
  %0 = torch.operator "onnx.Transpose"(%a) {torch.onnx.perm = [0 : si64, 3 : si64, 1 : si64, 2 : si64]} : (!last) -> !first
  %1 = torch.operator "onnx.Transpose"(%b) {torch.onnx.perm = [0 : si64, 3 : si64, 1 : si64, 2 : si64]} : (!last) -> !first
  %y = torch.operator "onnx.Concat"(%0, %1) {torch.onnx.axis = 1 : si64} : (!first, !first) -> !first_twice
  return %y : !first_twice
}

// CHECK-LABEL: @so_does_a_split(
func.func @so_does_a_split(%x: !last) -> (!first_half, !first_half) {
  // CHECK: [[PARTS:%.+]]:2 = torch.operator "onnx.Split"(%arg0, {{%.+}}) {torch.onnx.axis = 3 : si64}
  // CHECK-NEXT: "onnx.Transpose"([[PARTS]]#0)
  // CHECK-NEXT: "onnx.Transpose"([[PARTS]]#1)
  %0 = torch.operator "onnx.Transpose"(%x) {torch.onnx.perm = [0 : si64, 3 : si64, 1 : si64, 2 : si64]} : (!last) -> !first
  %sizes = torch.operator "onnx.Constant"() {torch.onnx.value = dense<[2, 2]> : tensor<2xsi64>} : () -> !pair
  %left, %right = torch.operator "onnx.Split"(%0, %sizes) {torch.onnx.axis = 1 : si64} : (!first, !pair) -> (!first_half, !first_half)
  return %left, %right : !first_half, !first_half
}

// CHECK-LABEL: @a_mean_over_the_image_ends_it(
func.func @a_mean_over_the_image_ends_it(%x: !last) -> !means {
  // CHECK-NEXT: [[AXES:%.+]] = torch.operator "onnx.Constant"{{.*}}dense<[1, 2]>
  // CHECK-NEXT: [[MEANS:%.+]] = torch.operator "onnx.ReduceMean"(%arg0, [[AXES]])
  // CHECK-NEXT: return [[MEANS]]
  %0 = torch.operator "onnx.Transpose"(%x) {torch.onnx.perm = [0 : si64, 3 : si64, 1 : si64, 2 : si64]} : (!last) -> !first
  %axes = torch.operator "onnx.Constant"() {torch.onnx.value = dense<[2, 3]> : tensor<2xsi64>} : () -> !pair
  %y = torch.operator "onnx.ReduceMean"(%0, %axes) {torch.onnx.keepdims = 0 : si64} : (!first, !pair) -> !means
  return %y : !means
}

// CHECK-LABEL: @across_a_run_time_scale_for_each_sample(
func.func @across_a_run_time_scale_for_each_sample(%x: !last) -> (!last_codes, !scales, !zero_points) {
  // CHECK-NEXT: [[Q:%.+]]:3 = "qpipe.dynamic_quantize"(%arg0)
  // CHECK-NEXT: return [[Q]]#0, [[Q]]#1, [[Q]]#2
  %0 = torch.operator "onnx.Transpose"(%x) {torch.onnx.perm = [0 : si64, 3 : si64, 1 : si64, 2 : si64]} : (!last) -> !first
  %codes, %scale, %zero_point = "qpipe.dynamic_quantize"(%0) : (!first) -> (!first_codes, !scales, !zero_points)
  %y = torch.operator "onnx.Transpose"(%codes) {torch.onnx.perm = [0 : si64, 2 : si64, 3 : si64, 1 : si64]} : (!first_codes) -> !last_codes
  return %y, %scale, %zero_point : !last_codes, !scales, !zero_points
}

// CHECK-LABEL: @equal_transposes_become_one(
func.func @equal_transposes_become_one(%x: !first) -> (!last, !last) {
  // CHECK-NEXT: [[Y:%.+]] = torch.operator "onnx.Transpose"(%arg0)
  // CHECK-NEXT: return [[Y]], [[Y]]
  %0 = torch.operator "onnx.Transpose"(%x) {torch.onnx.perm = [0 : si64, 2 : si64, 3 : si64, 1 : si64]} : (!first) -> !last
  %1 = torch.operator "onnx.Transpose"(%x) {torch.onnx.perm = [0 : si64, 2 : si64, 3 : si64, 1 : si64]} : (!first) -> !last
  return %0, %1 : !last, !last
}

// CHECK-LABEL: @an_image_that_becomes_tokens(
func.func @an_image_that_becomes_tokens(%x: !last) -> !torch.vtensor<[1,30,4],f32> {
  // CHECK-NOT: Transpose
  // CHECK: [[TOKENS:%.+]] = torch.operator "onnx.Reshape"(%arg0,
  // CHECK-NEXT: return [[TOKENS]]
  %0 = torch.operator "onnx.Transpose"(%x) {torch.onnx.perm = [0 : si64, 3 : si64, 1 : si64, 2 : si64]} : (!last) -> !first
  %shape = torch.operator "onnx.Constant"() {torch.onnx.value = dense<[1, 4, 30]> : tensor<3xsi64>} : () -> !torch.vtensor<[3],si64>
  %1 = torch.operator "onnx.Reshape"(%0, %shape) : (!first, !torch.vtensor<[3],si64>) -> !torch.vtensor<[1,4,30],f32>
  %y = torch.operator "onnx.Transpose"(%1) {torch.onnx.perm = [0 : si64, 2 : si64, 1 : si64]} : (!torch.vtensor<[1,4,30],f32>) -> !torch.vtensor<[1,30,4],f32>
  return %y : !torch.vtensor<[1,30,4],f32>
}

// CHECK-LABEL: @where_that_copy_saves_two(
func.func @where_that_copy_saves_two(%x: !last, %other: !first) -> !last {
  // CHECK-NEXT: [[OTHER:%.+]] = torch.operator "onnx.Transpose"(%arg1)
  // CHECK-NEXT: [[SUM:%.+]] = torch.operator "onnx.Add"(%arg0, [[OTHER]])
  // CHECK-NEXT: return [[SUM]]
  %0 = torch.operator "onnx.Transpose"(%x) {torch.onnx.perm = [0 : si64, 3 : si64, 1 : si64, 2 : si64]} : (!last) -> !first
  %1 = torch.operator "onnx.Add"(%0, %other) : (!first, !first) -> !first
  %y = torch.operator "onnx.Transpose"(%1) {torch.onnx.perm = [0 : si64, 2 : si64, 3 : si64, 1 : si64]} : (!first) -> !last
  return %y : !last
}

// CHECK-LABEL: @a_resize_is_told_its_axes(
func.func @a_resize_is_told_its_axes(%x: !last, %scales: !torch.vtensor<[4],f32>) -> !torch.vtensor<[1,4,?,?],f32> {
  // CHECK: "onnx.Resize"(%arg0, {{.*}}axes = [0 : si64, 3 : si64, 1 : si64, 2 : si64]{{.*}}-> !torch.vtensor<[1,?,?,4],f32>
  // CHECK-NEXT: "onnx.Transpose"
  %none = torch.constant.none
  %0 = torch.operator "onnx.Transpose"(%x) {torch.onnx.perm = [0 : si64, 3 : si64, 1 : si64, 2 : si64]} : (!last) -> !first
  %y = torch.operator "onnx.Resize"(%0, %none, %scales) : (!first, !torch.none, !torch.vtensor<[4],f32>) -> !torch.vtensor<[1,4,?,?],f32>
  return %y : !torch.vtensor<[1,4,?,?],f32>
}
