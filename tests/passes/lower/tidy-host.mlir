// RUN: pyqpipe opt %s --passes 'lower-onnx{native},tidy-host' | filecheck %s

!x = !torch.vtensor<[?,32],f32>

// Both sums need the same check, which comes before all work.
// CHECK-LABEL: func.func @checked_once
// CHECK-NOT: linalg
// CHECK: differ in size
// CHECK-NOT: {{differ in size|tensor.dim}}
// CHECK: return
func.func @checked_once(%x: !x, %other: !x) -> !x {
  %gate = torch.operator "onnx.Relu"(%x) : (!x) -> !x
  %sum = torch.operator "onnx.Add"(%gate, %other) : (!x, !x) -> !x
  %y = torch.operator "onnx.Add"(%sum, %other) : (!x, !x) -> !x
  return %y : !x
}
