// RUN: pyqpipe opt %s --passes averages-to-convs | filecheck %s

!codes = !torch.vtensor<[1,3,4,4],ui8>
!image = !torch.vtensor<[1,3,4,4],f32>
!halved = !torch.vtensor<[1,3,2,2],f32>
!point = !torch.vtensor<[1,3,1,1],f32>
#q = #qpipe.quant<"uint8", 0.5 : f32, 0>

// CHECK-LABEL: @a_pool_that_counts_its_padding(
func.func @a_pool_that_counts_its_padding(%codes: !codes) -> !halved {
  // CHECK-NEXT: [[X:%.+]] = "qpipe.dequantize"
  // CHECK-NEXT: [[ONES:%.+]] = "qpipe.weight"{{.*}}dense<1> : tensor<3x1x3x3xsi8>
  // CHECK-NEXT: [[NINTH:%.+]] = "qpipe.weight"{{.*}}dense<0.111111112>
  // CHECK-NEXT: [[WEIGHT:%.+]] = "qpipe.constexpr_affine_dequantize"([[ONES]], [[NINTH]])
  // CHECK-NEXT: "onnx.Conv"([[X]], [[WEIGHT]]) {{.*}}group = 3 {{.*}}pads = [1 {{.*}}strides = [2 : si64, 2 : si64]
  %x = "qpipe.dequantize"(%codes) {quantization = #q} : (!codes) -> !image
  %y = torch.operator "onnx.AveragePool"(%x) {torch.onnx.kernel_shape = [3 : si64, 3 : si64], torch.onnx.strides = [2 : si64, 2 : si64], torch.onnx.pads = [1 : si64, 1 : si64, 1 : si64, 1 : si64], torch.onnx.count_include_pad = 1 : si64} : (!image) -> !halved
  return %y : !halved
}

// CHECK-LABEL: @a_global_pool(
func.func @a_global_pool(%codes: !codes) -> !point {
  // CHECK: dense<1> : tensor<3x1x4x4xsi8>
  // CHECK-NEXT: dense<6.250000e-02>
  // CHECK: "onnx.Conv"{{.*}}-> !torch.vtensor<[1,3,1,1],f32>
  %x = "qpipe.dequantize"(%codes) {quantization = #q} : (!codes) -> !image
  %y = torch.operator "onnx.GlobalAveragePool"(%x) : (!image) -> !point
  return %y : !point
}

// CHECK-LABEL: @a_pool_whose_count_varies_stays(
func.func @a_pool_whose_count_varies_stays(%codes: !codes) -> !image {
  // CHECK: "onnx.AveragePool"
  %x = "qpipe.dequantize"(%codes) {quantization = #q} : (!codes) -> !image
  %y = torch.operator "onnx.AveragePool"(%x) {torch.onnx.kernel_shape = [3 : si64, 3 : si64], torch.onnx.pads = [1 : si64, 1 : si64, 1 : si64, 1 : si64]} : (!image) -> !image
  return %y : !image
}

// CHECK-LABEL: @so_does_a_global_pool_of_floats(
func.func @so_does_a_global_pool_of_floats(%x: !image) -> !point {
  // CHECK-NEXT: "onnx.GlobalAveragePool"(%arg0)
  %y = torch.operator "onnx.GlobalAveragePool"(%x) : (!image) -> !point
  return %y : !point
}

// CHECK-LABEL: @a_window_of_floats(
func.func @a_window_of_floats(%x: !image) -> !halved {
  // CHECK-NEXT: [[SHARES:%.+]] = "qpipe.weight"{{.*}}dense<2.500000e-01> : tensor<3x1x2x2xf32>
  // CHECK-NEXT: "onnx.Conv"(%arg0, [[SHARES]]) {{.*}}group = 3
  %y = torch.operator "onnx.AveragePool"(%x) {torch.onnx.kernel_shape = [2 : si64, 2 : si64], torch.onnx.strides = [2 : si64, 2 : si64]} : (!image) -> !halved
  return %y : !halved
}
