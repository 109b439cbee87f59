// RUN: pyqpipe opt %s --passes fuse-layer-norm | filecheck %s

!rows = !torch.vtensor<[?,3,4],f32>
!codes = !torch.vtensor<[?,3,4],ui8>
!vector = !torch.vtensor<[4],f32>
!plane = !torch.vtensor<[3,4],f32>
#q = #qpipe.quant<"uint8", 0.5 : f32, 128>

// CHECK-LABEL: @floats_and_codes_come_from_one_op(
func.func @floats_and_codes_come_from_one_op(%x: !rows, %scale: !vector, %bias: !vector) -> (!rows, !codes) {
  // CHECK-NEXT: [[NORM:%.+]]:2 = "qpipe.layer_norm"(%arg0, %arg1, %arg2) {epsilon = 2.500000e-01
  // CHECK-SAME: quantization = #qpipe.quant<"uint8", 5.0
  // CHECK-NEXT: return [[NORM]]#0, [[NORM]]#1
  %y = torch.operator "onnx.LayerNormalization"(%x, %scale, %bias) {torch.onnx.epsilon = 0.25 : f32} : (!rows, !vector, !vector) -> !rows
  %codes = "qpipe.quantize"(%y) {quantization = #q} : (!rows) -> !codes
  return %y, %codes : !rows, !codes
}

// CHECK-LABEL: @factors_on_the_way_to_the_codes(
func.func @factors_on_the_way_to_the_codes(%x: !rows, %scale: !vector, %bias: !vector) -> !codes {
  // CHECK-NEXT: [[FACTORS:%.+]] = "qpipe.weight"{{.*}}dense<2.000000e+00>
  // CHECK-NEXT: [[NORM:%.+]]:2 = "qpipe.layer_norm"(%arg0, %arg1, %arg2, [[FACTORS]])
  // CHECK-NEXT: return [[NORM]]#1
  %y = torch.operator "onnx.LayerNormalization"(%x, %scale, %bias) : (!rows, !vector, !vector) -> !rows
  %factors = "qpipe.weight"() {key = "factors", value = 2.0} : () -> !vector
  %equalized = torch.operator "onnx.Mul"(%y, %factors) : (!rows, !vector) -> !rows
  %codes = "qpipe.quantize"(%equalized) {quantization = #q} : (!rows) -> !codes
  return %codes : !codes
}

// CHECK-LABEL: @a_missing_bias_is_zero(
func.func @a_missing_bias_is_zero(%x: !rows, %scale: !vector) -> !rows {
  // CHECK-NEXT: [[BIAS:%.+]] = "qpipe.weight"{{.*}}dense<0.000000e+00> : tensor<4xf32>
  // CHECK-NEXT: [[NORM:%[0-9]+]] = "qpipe.layer_norm"(%arg0, %arg1, [[BIAS]])
  // CHECK-NEXT: return [[NORM]]
  %y = torch.operator "onnx.LayerNormalization"(%x, %scale) : (!rows, !vector) -> !rows
  return %y : !rows
}

// CHECK-LABEL: @a_norm_of_two_axes_stays(
func.func @a_norm_of_two_axes_stays(%x: !rows, %scale: !plane) -> !rows {
  // CHECK-NEXT: "onnx.LayerNormalization"
  %y = torch.operator "onnx.LayerNormalization"(%x, %scale) {torch.onnx.axis = 1 : si64} : (!rows, !plane) -> !rows
  return %y : !rows
}

!column = !torch.vtensor<[?,3,1],f32>

// CHECK-LABEL: @an_rms_norm_is_not_centered(
func.func @an_rms_norm_is_not_centered(%x: !rows, %scale: !vector) -> !rows {
  // CHECK: [[NORM:%[0-9]+]] = "qpipe.layer_norm"(%arg0, %arg1, {{.*}}) {centered = false, epsilon = 2.500000e-01
  // CHECK-NEXT: return [[NORM]]
  %axes = torch.operator "onnx.Constant"() {torch.onnx.value = dense<-1> : tensor<1xsi64>} : () -> !torch.vtensor<[1],si64>
  %epsilon = torch.operator "onnx.Constant"() {torch.onnx.value = dense<0.25> : tensor<f32>} : () -> !torch.vtensor<[],f32>
  %square = torch.operator "onnx.Mul"(%x, %x) : (!rows, !rows) -> !rows
  %mean = torch.operator "onnx.ReduceMean"(%square, %axes) : (!rows, !torch.vtensor<[1],si64>) -> !column
  %sum = torch.operator "onnx.Add"(%mean, %epsilon) : (!column, !torch.vtensor<[],f32>) -> !column
  %root = torch.operator "onnx.Sqrt"(%sum) : (!column) -> !column
  %normal = torch.operator "onnx.Div"(%x, %root) : (!rows, !column) -> !rows
  %y = torch.operator "onnx.Mul"(%normal, %scale) : (!rows, !vector) -> !rows
  return %y : !rows
}
