// RUN: pyqpipe opt %s --passes 'lower-onnx{native},tidy-host,fuse-loops' | filecheck %s

!x = !torch.vtensor<[?,32],f32>
!row = !torch.vtensor<[32],f32>

// The row's exponentials are computed once, and not for each row. The rest is one kernel.
// CHECK-LABEL: func.func @chain
// CHECK-COUNT-2: "flow.dispatch"
// CHECK-NOT: {{flow.dispatch|linalg}}
// CHECK: return
func.func @chain(%x: !x, %other: !x, %row: !row) -> !x {
  %gains = torch.operator "onnx.Exp"(%row) : (!row) -> !row
  %scaled = torch.operator "onnx.Mul"(%x, %gains) : (!x, !row) -> !x
  %gate = torch.operator "onnx.Sigmoid"(%scaled) : (!x) -> !x
  %gated = torch.operator "onnx.Mul"(%scaled, %gate) : (!x, !x) -> !x
  %y = torch.operator "onnx.Add"(%gated, %other) : (!x, !x) -> !x
  return %y : !x
}
