// RUN: pyqpipe opt %s --passes fuse-contractions | filecheck %s

!rows = !torch.vtensor<[?,2],f32>
!row_codes = !torch.vtensor<[?,2],ui8>
!signed_row_codes = !torch.vtensor<[?,2],si8>
!row_scales = !torch.vtensor<[?],f32>
!row_zero_points = !torch.vtensor<[?],ui8>
!matrix = !torch.vtensor<[2,2],f32>
!matrix_codes = !torch.vtensor<[2,2],si8>
!column_scales = !torch.vtensor<[1,2],f32>
!vector = !torch.vtensor<[2],f32>
!scalar = !torch.vtensor<[],f32>
!image = !torch.vtensor<[1,2,4,4],f32>
!doubled = !torch.vtensor<[1,2,8,8],f32>
!filter = !torch.vtensor<[2,2,3,3],f32>
!upsampler = !torch.vtensor<[2,2,2,2],f32>
#in = #qpipe.quant<"uint8", 0.5 : f32, 128>
#positive = #qpipe.quant<"uint8", 0.25 : f32, 0>
#symmetric = #qpipe.quant<"int8", 0.25 : f32, 0>

// Saturating to these codes does what the Relu does.
// CHECK-LABEL: @codes_in_and_codes_out(
func.func @codes_in_and_codes_out(%codes: !row_codes) -> !row_codes {
  // CHECK: [[W:%.+]] = "qpipe.constexpr_affine_dequantize"
  // CHECK-NEXT: [[BIAS:%.+]] = "qpipe.weight"{{.*}}dense<[1.000000e+00, 2.000000e+00]>
  // CHECK-NEXT: [[Y:%.+]] = "qpipe.matmul"(%arg0, [[W]], [[BIAS]])
  // CHECK-SAME: epilogue = [#qpipe.step<"add", [], unit>, #qpipe.step<"quantize", [], #qpipe.quant<"uint8", 2.5
  // CHECK-SAME: quantization = #qpipe.quant<"uint8", 5.0
  // CHECK-NEXT: return [[Y]]
  %x = "qpipe.dequantize"(%codes) {quantization = #in} : (!row_codes) -> !rows
  %w_codes = "qpipe.weight"() {key = "w_codes", value = 3} : () -> !matrix_codes
  %w_scale = "qpipe.weight"() {key = "w_scale", value = 0.5} : () -> !column_scales
  %w = "qpipe.constexpr_affine_dequantize"(%w_codes, %w_scale) {block = [0, 1], operandSegmentSizes = array<i32: 1, 1, 0, 0>} : (!matrix_codes, !column_scales) -> !matrix
  %bias = "qpipe.weight"() {key = "bias", value = [1.0, 2.0]} : () -> !vector
  %0 = torch.operator "onnx.MatMul"(%x, %w) : (!rows, !matrix) -> !rows
  %1 = torch.operator "onnx.Add"(%0, %bias) : (!rows, !vector) -> !rows
  %2 = torch.operator "onnx.Relu"(%1) : (!rows) -> !rows
  %y = "qpipe.quantize"(%2) {quantization = #positive} : (!rows) -> !row_codes
  return %y : !row_codes
}

// CHECK-LABEL: @symmetric_codes_keep_the_relu(
func.func @symmetric_codes_keep_the_relu(%x: !rows) -> !signed_row_codes {
  // CHECK: "qpipe.matmul"{{.*}}epilogue = [#qpipe.step<"relu", [], unit>, #qpipe.step<"quantize", [], #qpipe.quant<"int8"
  %w = "qpipe.weight"() {key = "w", value = 1.0} : () -> !matrix
  %0 = torch.operator "onnx.MatMul"(%x, %w) : (!rows, !matrix) -> !rows
  %1 = torch.operator "onnx.Relu"(%0) : (!rows) -> !rows
  %y = "qpipe.quantize"(%1) {quantization = #symmetric} : (!rows) -> !signed_row_codes
  return %y : !signed_row_codes
}

// CHECK-LABEL: @run_time_scales(
func.func @run_time_scales(%codes: !row_codes, %scale: !row_scales, %zero_point: !row_zero_points) -> !rows {
  // CHECK: [[W:%.+]] = "qpipe.constexpr_affine_dequantize"
  // CHECK-NEXT: "qpipe.matmul"(%arg0, [[W]], %arg1, %arg2)
  %x = "qpipe.dynamic_dequantize"(%codes, %scale, %zero_point) : (!row_codes, !row_scales, !row_zero_points) -> !rows
  %w_codes = "qpipe.weight"() {key = "w_codes", value = 3} : () -> !matrix_codes
  %w_scale = "qpipe.weight"() {key = "w_scale", value = 0.5} : () -> !column_scales
  %w = "qpipe.constexpr_affine_dequantize"(%w_codes, %w_scale) {block = [0, 1], operandSegmentSizes = array<i32: 1, 1, 0, 0>} : (!matrix_codes, !column_scales) -> !matrix
  %y = torch.operator "onnx.MatMul"(%x, %w) : (!rows, !matrix) -> !rows
  return %y : !rows
}

// CHECK-LABEL: @a_float_weight_leaves_the_dequantize(
func.func @a_float_weight_leaves_the_dequantize(%codes: !row_codes) -> !rows {
  // CHECK-NEXT: [[X:%.+]] = "qpipe.dequantize"(%arg0)
  // CHECK: "qpipe.matmul"([[X]],
  // CHECK: Notice: dense: {{.*}} multiplies in float: {{.*}} needs integer weights
  %x = "qpipe.dequantize"(%codes) {quantization = #in} : (!row_codes) -> !rows
  %w = "qpipe.weight"() {key = "w", value = 1.0} : () -> !matrix
  %y = torch.operator "onnx.MatMul"(%x, %w) : (!rows, !matrix) -> !rows loc("dense")
  return %y : !rows
}

// CHECK-LABEL: @the_attributes_of_a_gemm(
func.func @the_attributes_of_a_gemm(%x: !rows) -> !rows {
  // CHECK: [[ALPHA:%.+]] = "qpipe.weight"{{.*}}dense<5.000000e-01> : tensor<2xf32>
  // CHECK-NEXT: [[BIAS:%.+]] = "qpipe.weight"{{.*}}dense<6.000000e+00> : tensor<2xf32>
  // CHECK-NEXT: "qpipe.matmul"(%arg0, {{%.+}}, [[ALPHA]], [[BIAS]])
  // CHECK-SAME: epilogue = [#qpipe.step<"mul", [], unit>, #qpipe.step<"add", [], unit>]{{.*}}transposed = true
  %w = "qpipe.weight"() {key = "w", value = 1.0} : () -> !matrix
  %bias = "qpipe.weight"() {key = "bias", value = 3.0} : () -> !vector
  %y = torch.operator "onnx.Gemm"(%x, %w, %bias) {torch.onnx.alpha = 0.5 : f32, torch.onnx.beta = 2.0 : f32, torch.onnx.transB = 1 : si64} : (!rows, !matrix, !vector) -> !rows
  return %y : !rows
}

// CHECK-LABEL: @activations(
func.func @activations(%x: !rows) -> !rows {
  // CHECK: [[Y:%.+]] = "qpipe.matmul"
  // CHECK-SAME: "silu"
  // CHECK-SAME: "clip", [-5.000000e-01 : f32, 0x7F800000 : f32]
  // CHECK-SAME: "leaky_relu", [2.500000e-01 : f32]
  // CHECK-SAME: "hard_sigmoid", [2.000000e-01 : f32, 5.000000e-01 : f32]
  // CHECK-SAME: "hard_swish"
  // CHECK-SAME: "gelu"
  // CHECK-SAME: "gelu_tanh"
  // CHECK-SAME: "tanh"
  // CHECK-NEXT: return [[Y]]
  %w = "qpipe.weight"() {key = "w", value = 1.0} : () -> !matrix
  %low = torch.operator "onnx.Constant"() {torch.onnx.value = dense<-0.5> : tensor<f32>} : () -> !scalar
  %0 = torch.operator "onnx.MatMul"(%x, %w) : (!rows, !matrix) -> !rows
  %gate = torch.operator "onnx.Sigmoid"(%0) : (!rows) -> !rows
  %1 = torch.operator "onnx.Mul"(%0, %gate) : (!rows, !rows) -> !rows
  %2 = torch.operator "onnx.Clip"(%1, %low) : (!rows, !scalar) -> !rows
  %3 = torch.operator "onnx.LeakyRelu"(%2) {torch.onnx.alpha = 0.25 : f32} : (!rows) -> !rows
  %4 = torch.operator "onnx.HardSigmoid"(%3) : (!rows) -> !rows
  %5 = torch.operator "onnx.HardSwish"(%4) : (!rows) -> !rows
  %6 = torch.operator "onnx.Gelu"(%5) : (!rows) -> !rows
  %7 = torch.operator "onnx.Gelu"(%6) {torch.onnx.approximate = "tanh"} : (!rows) -> !rows
  %y = torch.operator "onnx.Tanh"(%7) : (!rows) -> !rows
  return %y : !rows
}

// CHECK-LABEL: @a_result_with_two_users_ends_the_epilogue(
func.func @a_result_with_two_users_ends_the_epilogue(%x: !rows) -> (!rows, !rows) {
  // CHECK: [[Y:%.+]] = "qpipe.matmul"{{.*}}epilogue = [],
  // CHECK-NEXT: "onnx.Relu"([[Y]])
  %w = "qpipe.weight"() {key = "w", value = 1.0} : () -> !matrix
  %0 = torch.operator "onnx.MatMul"(%x, %w) : (!rows, !matrix) -> !rows
  %1 = torch.operator "onnx.Relu"(%0) : (!rows) -> !rows
  return %0, %1 : !rows, !rows
}

// CHECK-LABEL: @the_later_of_two_takes_the_add(
func.func @the_later_of_two_takes_the_add(%x: !rows) -> !rows {
  // CHECK: [[FIRST:%.+]] = "qpipe.matmul"{{.*}}epilogue = [],
  // CHECK-NEXT: [[SECOND:%.+]] = "qpipe.matmul"(%arg0, {{%.+}}, [[FIRST]]) {epilogue = [#qpipe.step<"add_residual", [], unit>]
  // CHECK-NEXT: return [[SECOND]]
  %w = "qpipe.weight"() {key = "w", value = 1.0} : () -> !matrix
  %0 = torch.operator "onnx.MatMul"(%x, %w) : (!rows, !matrix) -> !rows
  %1 = torch.operator "onnx.MatMul"(%x, %w) : (!rows, !matrix) -> !rows
  %y = torch.operator "onnx.Add"(%0, %1) : (!rows, !rows) -> !rows
  return %y : !rows
}

// CHECK-LABEL: @a_fake_quantization_before_a_residual_of_codes(
func.func @a_fake_quantization_before_a_residual_of_codes(%x: !rows, %shortcut: !row_codes) -> !rows {
  // CHECK: [[Y:%.+]] = "qpipe.matmul"(%arg0, {{%.+}}, %arg1)
  // CHECK-SAME: "round", [], #qpipe.quant<"int8"
  // CHECK-SAME: "add_residual", [], #qpipe.quant<"uint8", 5.0
  // CHECK-NEXT: return [[Y]]
  %w = "qpipe.weight"() {key = "w", value = 1.0} : () -> !matrix
  %0 = torch.operator "onnx.MatMul"(%x, %w) : (!rows, !matrix) -> !rows
  %1 = "qpipe.quantize"(%0) {quantization = #symmetric} : (!rows) -> !signed_row_codes
  %2 = "qpipe.dequantize"(%1) {quantization = #symmetric} : (!signed_row_codes) -> !rows
  %3 = "qpipe.dequantize"(%shortcut) {quantization = #in} : (!row_codes) -> !rows
  %y = torch.operator "onnx.Add"(%2, %3) : (!rows, !rows) -> !rows
  return %y : !rows
}

// CHECK-LABEL: @a_convolution_becomes_channels_last(
func.func @a_convolution_becomes_channels_last(%x: !image) -> !image {
  // CHECK: [[X:%.+]] = torch.operator "onnx.Transpose"(%arg0) {{.*}}-> !torch.vtensor<[1,4,4,2],f32>
  // CHECK-NEXT: [[Y:%.+]] = "qpipe.conv"([[X]], {{.*}}window = #qpipe.window<[3, 3], [1, 1], [1, 1], [2, 1], [0, 1]>
  // CHECK-NEXT: "onnx.Transpose"([[Y]]) {{.*}}-> !torch.vtensor<[1,2,4,4],f32>
  %w = "qpipe.weight"() {key = "w", value = 1.0} : () -> !filter
  %y = torch.operator "onnx.Conv"(%x, %w) {torch.onnx.pads = [2 : si64, 1 : si64, 0 : si64, 1 : si64]} : (!image, !filter) -> !image
  return %y : !image
}

// Each of the four phases is a convolution of size 1.
// CHECK-LABEL: @a_transposed_convolution_becomes_a_plain_one(
func.func @a_transposed_convolution_becomes_a_plain_one(%x: !image) -> !doubled {
  // CHECK-NOT: onnx.ConvTranspose
  // CHECK: "qpipe.conv"{{.*}}"relu"{{.*}}window<[1, 1], {{.*}}-> !torch.vtensor<[1,4,4,8],f32>
  // CHECK: "onnx.Reshape"{{.*}}-> !torch.vtensor<[1,8,8,2],f32>
  // CHECK-NEXT: "onnx.Transpose"
  // CHECK-NEXT: return
  %w = "qpipe.weight"() {key = "w", value = 1.0} : () -> !upsampler
  %0 = torch.operator "onnx.ConvTranspose"(%x, %w) {torch.onnx.strides = [2 : si64, 2 : si64]} : (!image, !upsampler) -> !doubled
  %y = torch.operator "onnx.Relu"(%0) : (!doubled) -> !doubled
  return %y : !doubled
}

// CHECK-LABEL: @a_computed_weight_stays(
func.func @a_computed_weight_stays(%x: !rows, %w: !matrix) -> !rows {
  // CHECK-NEXT: "onnx.MatMul"(%arg0, %arg1)
  %y = torch.operator "onnx.MatMul"(%x, %w) : (!rows, !matrix) -> !rows
  return %y : !rows
}

// CHECK-LABEL: @only_the_weights_own_blocks_are_taken_in(
func.func @only_the_weights_own_blocks_are_taken_in(%x: !rows) -> !rows {
  // CHECK: [[Y:%.+]] = "qpipe.matmul"(%arg0, {{.*}}input_block = 32
  // CHECK-NEXT: [[FAKE:%.+]] = "qpipe.round_blocks"([[Y]]) {block = 64
  // CHECK-NEXT: "qpipe.matmul"([[FAKE]],
  // CHECK-NOT: input_block
  %codes = "qpipe.weight"() {key = "codes", value = 3} : () -> !torch.vtensor<[2,2],si8>
  %scale = "qpipe.weight"() {key = "scale", value = 0.5} : () -> !torch.vtensor<[1,2],f32>
  %w = "qpipe.constexpr_affine_dequantize"(%codes, %scale) {block = [0, 1], operandSegmentSizes = array<i32: 1, 1, 0, 0>} : (!torch.vtensor<[2,2],si8>, !torch.vtensor<[1,2],f32>) -> !matrix
  %0 = "qpipe.round_blocks"(%x) {block = 32} : (!rows) -> !rows
  %1 = torch.operator "onnx.MatMul"(%0, %w) : (!rows, !matrix) -> !rows
  %2 = "qpipe.round_blocks"(%1) {block = 64} : (!rows) -> !rows
  %y = torch.operator "onnx.MatMul"(%2, %w) : (!rows, !matrix) -> !rows
  return %y : !rows
}

// CHECK-LABEL: @factors_cross_a_relu(
func.func @factors_cross_a_relu(%codes: !row_codes) -> !row_codes {
  // CHECK: [[SCALE:%.+]] = "qpipe.weight"{{.*}}1.000000e+00, 2.000000e+00]]>
  // CHECK-NEXT: [[W:%.+]] = "qpipe.constexpr_affine_dequantize"(%{{.+}}, [[SCALE]])
  // CHECK-NEXT: "qpipe.matmul"(%arg0, [[W]]) {epilogue = [#qpipe.step<"quantize"
  %x = "qpipe.dequantize"(%codes) {quantization = #in} : (!row_codes) -> !rows
  %w_codes = "qpipe.weight"() {key = "w_codes", value = 3} : () -> !matrix_codes
  %w_scale = "qpipe.weight"() {key = "w_scale", value = 0.5} : () -> !column_scales
  %w = "qpipe.constexpr_affine_dequantize"(%w_codes, %w_scale) {block = [0, 1], operandSegmentSizes = array<i32: 1, 1, 0, 0>} : (!matrix_codes, !column_scales) -> !matrix
  %factors = "qpipe.weight"() {key = "factors", value = [2.0, 4.0]} : () -> !vector
  %0 = torch.operator "onnx.MatMul"(%x, %w) : (!rows, !matrix) -> !rows
  %1 = torch.operator "onnx.Relu"(%0) : (!rows) -> !rows
  %2 = torch.operator "onnx.Mul"(%1, %factors) : (!rows, !vector) -> !rows
  %y = "qpipe.quantize"(%2) {quantization = #positive} : (!rows) -> !row_codes
  return %y : !row_codes
}

// The zero point is 2 * 256 + 3.
// CHECK-LABEL: @words_are_two_planes_of_bytes(
func.func @words_are_two_planes_of_bytes(%codes: !torch.vtensor<[?,2],ui16>) -> !rows {
  // CHECK: [[HIGH:%.+]] = "qpipe.elementwise"(%arg0
  // CHECK-NEXT: [[LOW:%.+]] = "qpipe.elementwise"(%arg0, {{.*}}[[HIGH]])
  // CHECK-NEXT: [[FIRST:%.+]] = "qpipe.matmul"([[LOW]], [[W:%[0-9]+]]){{.*}}#qpipe.quant<"uint8", 5.000000e-01 : f32, 3
  // CHECK-NEXT: "qpipe.matmul"([[HIGH]], [[W]], [[FIRST]]){{.*}}"add_residual"{{.*}}"relu"{{.*}}"uint8", 1.280000e+02 : f32, 2
  %x = "qpipe.dequantize"(%codes) {quantization = #qpipe.quant<"uint16", 0.5 : f32, 515>} : (!torch.vtensor<[?,2],ui16>) -> !rows
  %w_codes = "qpipe.weight"() {key = "w_codes", value = 3} : () -> !matrix_codes
  %w_scale = "qpipe.weight"() {key = "w_scale", value = 0.5} : () -> !column_scales
  %w = "qpipe.constexpr_affine_dequantize"(%w_codes, %w_scale) {block = [0, 1], operandSegmentSizes = array<i32: 1, 1, 0, 0>} : (!matrix_codes, !column_scales) -> !matrix
  %0 = torch.operator "onnx.MatMul"(%x, %w) : (!rows, !matrix) -> !rows
  %y = torch.operator "onnx.Relu"(%0) : (!rows) -> !rows
  return %y : !rows
}
