// RUN: pyqpipe opt %s --passes lower-onnx | filecheck %s

!fixed = !torch.vtensor<[2,3],f32>
!rows = !torch.vtensor<[?,3],f32>
!bytes = !torch.vtensor<[4],ui8>

// CHECK-LABEL: @a_tested_form_is_left_to_iree(
func.func @a_tested_form_is_left_to_iree(%x: !fixed) -> !fixed {
  // CHECK-NEXT: "onnx.Add"(%arg0, %arg0)
  %y = torch.operator "onnx.Add"(%x, %x) : (!fixed, !fixed) -> !fixed
  return %y : !fixed
}

// CHECK-LABEL: @free_sizes_are_checked(
func.func @free_sizes_are_checked(%x: !rows, %z: !rows) -> !rows {
  // CHECK: "util.status.check_ok"{{.*}}has operands that differ in size
  // CHECK: linalg.generic
  // CHECK: arith.addf
  // CHECK-NOT: torch.operator
  %y = torch.operator "onnx.Add"(%x, %z) : (!rows, !rows) -> !rows
  return %y : !rows
}

// CHECK-LABEL: @unsigned_stays_unsigned(
func.func @unsigned_stays_unsigned(%x: !bytes, %z: !bytes) -> !bytes {
  // CHECK: [[X:%.+]] = arith.extui {{%.+}} : i8 to i32
  // CHECK-NEXT: [[Z:%.+]] = arith.extui {{%.+}} : i8 to i32
  // CHECK-NEXT: arith.cmpi sgt, [[X]], [[Z]]
  %y = torch.operator "onnx.Max"(%x, %z) : (!bytes, !bytes) -> !bytes
  return %y : !bytes
}

// CHECK-LABEL: @half_precision_accumulates_in_float32(
func.func @half_precision_accumulates_in_float32(%x: !torch.vtensor<[8192],f16>) -> !torch.vtensor<[1],f16> {
  // CHECK: arith.extf {{%.+}} : f16 to f32
  // CHECK: iterator_types = ["reduction"]
  // CHECK: arith.addf {{.*}} : f32
  // CHECK: arith.truncf {{%.+}} : f32 to f16
  %y = torch.operator "onnx.ReduceSum"(%x) : (!torch.vtensor<[8192],f16>) -> !torch.vtensor<[1],f16>
  return %y : !torch.vtensor<[1],f16>
}
