module attributes {qpipe.format = 1 : i64, qpipe.signature = "{\22inputs\22: [{\22name\22: \22image\22, \22dtype\22: \22float32\22, \22shape\22: [\22batch\22, 3, 6, 6], \22bounds\22: null}, {\22name\22: \22ids\22, \22dtype\22: \22int64\22, \22shape\22: [\22batch\22], \22bounds\22: null}], \22outputs\22: [{\22name\22: \22y\22, \22dtype\22: \22float32\22, \22shape\22: [\22batch\22, 32], \22bounds\22: null}]}", qpipe.source = "69ffe2ef03d5a017ae5a7c3cc36ac912f1a728d2ece74ec5bce2176bf9b66481", qpipe.source_bytes = 7785 : i64, qpipe.weights = "weights 1 318f204a4c2d489778b7a44a3850980ddbe959b3af2e4bd1b275c2b2ab06ccbc"} {
  func.func @main(%arg0: !torch.vtensor<[?,3,6,6],f32> loc("image"), %arg1: !torch.vtensor<[?],si64> loc("ids")) -> !torch.vtensor<[?,32],f32> attributes {qpipe.groups = {image = #qpipe.quant<"uint8", 0.0270176865 : f32, 128 : i64>, norm_out = #qpipe.quant<"uint8", 0.0205555316 : f32, 103 : i64>, relu1_out = #qpipe.quant<"uint8", 0.0160027612 : f32, 0 : i64>}, torch.onnx_meta.opset_version = 20 : si64} {
    %0 = "qpipe.weight"() {key = "c0.codes"} : () -> !torch.vtensor<[8,3,3,3],si8> loc("c0")
    %1 = "qpipe.weight"() {key = "c0.scale"} : () -> !torch.vtensor<[8,1,1,1],f32> loc("c0")
    %2 = "qpipe.constexpr_affine_dequantize"(%0, %1) {block = [1, 0, 0, 0], operandSegmentSizes = array<i32: 1, 1, 0, 0>, qpipe.names = ["c0"], qpipe.noise = 2.20244674E-5 : f32} : (!torch.vtensor<[8,3,3,3],si8>, !torch.vtensor<[8,1,1,1],f32>) -> !torch.vtensor<[8,3,3,3],f32> loc("c0")
    %3 = "qpipe.weight"() {key = "c2.codes"} : () -> !torch.vtensor<[12,32],si8> loc("c2")
    %4 = "qpipe.weight"() {key = "c2.scale"} : () -> !torch.vtensor<[12,1],f32> loc("c2")
    %5 = "qpipe.constexpr_affine_dequantize"(%3, %4) {block = [1, 0], operandSegmentSizes = array<i32: 1, 1, 0, 0>, qpipe.names = ["c2"], qpipe.noise = 3.3961398E-5 : f32} : (!torch.vtensor<[12,32],si8>, !torch.vtensor<[12,1],f32>) -> !torch.vtensor<[12,32],f32> loc("c2")
    %6 = "qpipe.weight"() {key = "c3", qpipe.names = ["c3"]} : () -> !torch.vtensor<[32],f32> loc("c3")
    %7 = "qpipe.weight"() {key = "c4", qpipe.names = ["c4"]} : () -> !torch.vtensor<[32],f32> loc("c4")
    %8 = "qpipe.weight"() {key = "c5.codes"} : () -> !torch.vtensor<[32,32],si8> loc("c5")
    %9 = "qpipe.weight"() {key = "c5.scale"} : () -> !torch.vtensor<[1,32],f32> loc("c5")
    %10 = "qpipe.constexpr_affine_dequantize"(%8, %9) {block = [0, 1], operandSegmentSizes = array<i32: 1, 1, 0, 0>, qpipe.names = ["c5"], qpipe.noise = 3.04129244E-5 : f32} : (!torch.vtensor<[32,32],si8>, !torch.vtensor<[1,32],f32>) -> !torch.vtensor<[32,32],f32> loc("c5")
    %11 = "qpipe.quantize"(%arg0) {qpipe.names = ["image.codes"], quantization = #qpipe.quant<"uint8", 0.0270176865 : f32, 128 : i64>} : (!torch.vtensor<[?,3,6,6],f32>) -> !torch.vtensor<[?,3,6,6],ui8> loc("conv")
    %12 = torch.operator "onnx.Transpose"(%11) {torch.onnx.perm = [0 : si64, 2 : si64, 3 : si64, 1 : si64]} : (!torch.vtensor<[?,3,6,6],ui8>) -> !torch.vtensor<[?,6,6,3],ui8>  loc("conv")
    %13 = "qpipe.weight"() {key = "conv.add"} : () -> !torch.vtensor<[8],f32> loc("conv")
    %14 = "qpipe.conv"(%12, %2, %13) {epilogue = [#qpipe.step<"add", [], unit>, #qpipe.step<"relu", [], unit>], groups = 1 : i64, operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0>, qpipe.names = [""], quantization = #qpipe.quant<"uint8", 0.0270176865 : f32, 128 : i64>, window = #qpipe.window<[3, 3], [1, 1], [1, 1], [0, 0], [0, 0]>} : (!torch.vtensor<[?,6,6,3],ui8>, !torch.vtensor<[8,3,3,3],f32>, !torch.vtensor<[8],f32>) -> !torch.vtensor<[?,4,4,8],f32> loc("conv")
    %15 = "qpipe.max_pool"(%14) {window = #qpipe.window<[2, 2], [2, 2], [1, 1], [0, 0], [0, 0]>} : (!torch.vtensor<[?,4,4,8],f32>) -> !torch.vtensor<[?,2,2,8],f32> loc("pool")
    %16 = torch.operator "onnx.Transpose"(%15) {qpipe.names = ["pool_out"], torch.onnx.perm = [0 : si64, 3 : si64, 1 : si64, 2 : si64]} : (!torch.vtensor<[?,2,2,8],f32>) -> !torch.vtensor<[?,8,2,2],f32>  loc("pool")
    %17 = torch.operator "onnx.Flatten"(%16) {qpipe.names = ["flatten3_out"]} : (!torch.vtensor<[?,8,2,2],f32>) -> !torch.vtensor<[?,32],f32>  loc("flatten3")
    %18 = "qpipe.gather"(%5, %arg1) {qpipe.names = ["embed_out"]} : (!torch.vtensor<[12,32],f32>, !torch.vtensor<[?],si64>) -> !torch.vtensor<[?,32],f32> loc("embed")
    %19 = torch.operator "onnx.Add"(%17, %18) {qpipe.names = ["add5_out"]} : (!torch.vtensor<[?,32],f32>, !torch.vtensor<[?,32],f32>) -> !torch.vtensor<[?,32],f32>  loc("add5")
    %20:2 = "qpipe.layer_norm"(%19, %6, %7) {epsilon = 9.99999974E-6 : f32, operandSegmentSizes = array<i32: 1, 1, 1, 0>, qpipe.names = ["norm_out", "norm_out.codes"], quantization = #qpipe.quant<"uint8", 0.0205555316 : f32, 103 : i64>, resultSegmentSizes = array<i32: 1, 1>} : (!torch.vtensor<[?,32],f32>, !torch.vtensor<[32],f32>, !torch.vtensor<[32],f32>) -> (!torch.vtensor<[?,32],f32>, !torch.vtensor<[?,32],ui8>) loc("norm")
    %21 = "qpipe.weight"() {key = "dense.add"} : () -> !torch.vtensor<[32],f32> loc("dense")
    %22 = "qpipe.matmul"(%20#1, %10, %21) {epilogue = [#qpipe.step<"add", [], unit>], operandSegmentSizes = array<i32: 1, 1, 1, 0, 0, 0>, qpipe.names = ["y"], quantization = #qpipe.quant<"uint8", 0.0205555316 : f32, 103 : i64>} : (!torch.vtensor<[?,32],ui8>, !torch.vtensor<[32,32],f32>, !torch.vtensor<[32],f32>) -> !torch.vtensor<[?,32],f32> loc("dense")
    return %22 : !torch.vtensor<[?,32],f32>
  }
}
