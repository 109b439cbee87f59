// RUN: pyqpipe opt %s --passes narrow-integers | filecheck %s

!long = !torch.vtensor<[4],si64>
!float = !torch.vtensor<[4],f32>

// CHECK-LABEL: @an_input_is_read_by_its_low_words(
func.func @an_input_is_read_by_its_low_words(%x: !long) -> !float {
  // CHECK: "flow.tensor.bitcast"{{.*}}-> tensor<4x2xi32>
  // CHECK: [[NARROW:%.+]] = torch.operator "onnx.Cast"{{.*}}-> !torch.vtensor<[4],si32>
  // CHECK-NEXT: "onnx.Cast"([[NARROW]]) {{.*}}-> !torch.vtensor<[4],f32>
  %y = torch.operator "onnx.Cast"(%x) {torch.onnx.to = 1 : si64} : (!long) -> !float
  return %y : !float
}
