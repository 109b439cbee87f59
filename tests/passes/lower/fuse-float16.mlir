// RUN: pyqpipe opt %s --passes fuse-float16 | filecheck %s

!rows = !torch.vtensor<[?,2],f16>
!matrix = !torch.vtensor<[2,2],f16>
!vector = !torch.vtensor<[2],f16>
!image = !torch.vtensor<[1,2,4,4],f16>
!filter = !torch.vtensor<[2,2,1,1],f16>

// CHECK-LABEL: @a_matmul_and_its_epilogue_are_widened(
func.func @a_matmul_and_its_epilogue_are_widened(%x: !rows) -> !rows {
  // CHECK-DAG: [[X:%.+]] = torch.operator "onnx.Cast"(%arg0) {{.*}}-> !torch.vtensor<[?,2],f32>
  // CHECK-DAG: [[W:%.+]] = "qpipe.constexpr_cast"{{.*}}-> !torch.vtensor<[2,2],f32>
  // CHECK: [[Y:%.+]] = "qpipe.matmul"([[X]], [[W]], {{%.+}}) {epilogue = [#qpipe.step<"add", [], unit>, #qpipe.step<"relu"
  // CHECK-NEXT: [[HALF:%.+]] = torch.operator "onnx.Cast"([[Y]]) {{.*}}-> !torch.vtensor<[?,2],f16>
  // CHECK-NEXT: return [[HALF]]
  %w = "qpipe.weight"() {key = "w", value = 1.0} : () -> !matrix
  %bias = "qpipe.weight"() {key = "bias", value = 2.0} : () -> !vector
  %0 = torch.operator "onnx.MatMul"(%x, %w) : (!rows, !matrix) -> !rows
  %1 = torch.operator "onnx.Add"(%0, %bias) : (!rows, !vector) -> !rows
  %y = torch.operator "onnx.Relu"(%1) : (!rows) -> !rows
  return %y : !rows
}

// CHECK-LABEL: @the_casts_lie_next_to_a_convolution(
func.func @the_casts_lie_next_to_a_convolution(%x: !image) -> !image {
  // CHECK: [[LAST:%.+]] = torch.operator "onnx.Transpose"(%arg0) {{.*}}-> !torch.vtensor<[1,4,4,2],f16>
  // CHECK-NEXT: [[X:%.+]] = torch.operator "onnx.Cast"([[LAST]])
  // CHECK-NEXT: [[Y:%.+]] = "qpipe.conv"([[X]],
  // CHECK-NEXT: [[HALF:%.+]] = torch.operator "onnx.Cast"([[Y]])
  // CHECK-NEXT: "onnx.Transpose"([[HALF]])
  %w = "qpipe.weight"() {key = "w", value = 1.0} : () -> !filter
  %y = torch.operator "onnx.Conv"(%x, %w) : (!image, !filter) -> !image
  return %y : !image
}

// CHECK-LABEL: @other_ops_stay_in_float16(
func.func @other_ops_stay_in_float16(%x: !rows, %w: !matrix) -> !rows {
  // CHECK-NEXT: [[Y:%.+]] = torch.operator "onnx.MatMul"(%arg0, %arg1)
  // CHECK-NEXT: "onnx.Relu"([[Y]])
  %0 = torch.operator "onnx.MatMul"(%x, %w) : (!rows, !matrix) -> !rows
  %y = torch.operator "onnx.Relu"(%0) : (!rows) -> !rows
  return %y : !rows
}
