// RUN: pyqpipe opt %s --passes fuse-pools | filecheck %s

!image = !torch.vtensor<[?,8,6,6],ui8>
!pooled = !torch.vtensor<[?,8,3,3],ui8>
!indices = !torch.vtensor<[?,8,3,3],si64>

// CHECK-LABEL: @rounding_sizes_up_becomes_padding(
func.func @rounding_sizes_up_becomes_padding(%x: !image) -> !pooled {
  // CHECK-NEXT: [[X:%.+]] = torch.operator "onnx.Transpose"(%arg0) {{.*}}-> !torch.vtensor<[?,6,6,8],ui8>
  // CHECK-NEXT: [[Y:%.+]] = "qpipe.max_pool"([[X]]) {window = #qpipe.window<[3, 3], [2, 2], [1, 1], [0, 0], [1, 1]>}
  // CHECK-NEXT: "onnx.Transpose"([[Y]]) {{.*}}-> !torch.vtensor<[?,8,3,3],ui8>
  %y = torch.operator "onnx.MaxPool"(%x) {torch.onnx.kernel_shape = [3 : si64, 3 : si64], torch.onnx.strides = [2 : si64, 2 : si64], torch.onnx.ceil_mode = 1 : si64} : (!image) -> !pooled
  return %y : !pooled
}

// CHECK-LABEL: @a_pool_that_returns_indices_is_reported(
func.func @a_pool_that_returns_indices_is_reported(%x: !image) -> (!pooled, !indices) {
  // CHECK-NEXT: "onnx.MaxPool"
  // CHECK: Notice: pool: {{.*}} it returns indices
  %y, %where = torch.operator "onnx.MaxPool"(%x) {torch.onnx.kernel_shape = [2 : si64, 2 : si64], torch.onnx.strides = [2 : si64, 2 : si64]} : (!image) -> (!pooled, !indices) loc("pool")
  return %y, %where : !pooled, !indices
}
