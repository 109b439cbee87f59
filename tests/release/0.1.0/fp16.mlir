module attributes {qpipe.format = 1 : i64, qpipe.signature = "{\22inputs\22: [{\22name\22: \22image\22, \22dtype\22: \22float32\22, \22shape\22: [\22batch\22, 3, 6, 6], \22bounds\22: null}, {\22name\22: \22ids\22, \22dtype\22: \22int64\22, \22shape\22: [\22batch\22], \22bounds\22: null}], \22outputs\22: [{\22name\22: \22y\22, \22dtype\22: \22float32\22, \22shape\22: [\22batch\22, 32], \22bounds\22: null}]}", qpipe.source = "69ffe2ef03d5a017ae5a7c3cc36ac912f1a728d2ece74ec5bce2176bf9b66481", qpipe.source_bytes = 7785 : i64, qpipe.weights = "weights 1 b8a2cd26b0d3d136863eb7d10457e12f1740c342fe985195d5781dc8edb9513a"} {
  func.func @main(%arg0: !torch.vtensor<[?,3,6,6],f32> loc("image"), %arg1: !torch.vtensor<[?],si64> loc("ids")) -> !torch.vtensor<[?,32],f32> attributes {torch.onnx_meta.opset_version = 20 : si64} {
    %0 = "qpipe.weight"() {key = "c0.float16"} : () -> !torch.vtensor<[8,3,3,3],f16> loc("c0")
    %1 = "qpipe.constexpr_cast"(%0) {qpipe.names = ["c0"], qpipe.noise = 3.94902493E-8 : f32} : (!torch.vtensor<[8,3,3,3],f16>) -> !torch.vtensor<[8,3,3,3],f32> loc("c0")
    %2 = torch.operator "onnx.Constant"() {qpipe.names = ["c1"], torch.onnx.value = dense<[-0.00360567984, -0.280599058, -0.433808386, 1.53301835, -0.0386725292, -1.00833035, -0.324300289, 0.339019865]> : tensor<8xf32>} : () -> !torch.vtensor<[8],f32>  loc("c1")
    %3 = "qpipe.weight"() {key = "c2.float16"} : () -> !torch.vtensor<[12,32],f16> loc("c2")
    %4 = "qpipe.constexpr_cast"(%3) {qpipe.names = ["c2"], qpipe.noise = 4.30332605E-8 : f32} : (!torch.vtensor<[12,32],f16>) -> !torch.vtensor<[12,32],f32> loc("c2")
    %5 = "qpipe.weight"() {key = "c3", qpipe.names = ["c3"]} : () -> !torch.vtensor<[32],f32> loc("c3")
    %6 = "qpipe.weight"() {key = "c4", qpipe.names = ["c4"]} : () -> !torch.vtensor<[32],f32> loc("c4")
    %7 = "qpipe.weight"() {key = "c5.float16"} : () -> !torch.vtensor<[32,32],f16> loc("c5")
    %8 = "qpipe.constexpr_cast"(%7) {qpipe.names = ["c5"], qpipe.noise = 4.39255317E-8 : f32} : (!torch.vtensor<[32,32],f16>) -> !torch.vtensor<[32,32],f32> loc("c5")
    %9 = "qpipe.weight"() {key = "c6", qpipe.names = ["c6"]} : () -> !torch.vtensor<[32],f32> loc("c6")
    %10 = torch.operator "onnx.Conv"(%arg0, %1, %2) {qpipe.names = ["conv_out"]} : (!torch.vtensor<[?,3,6,6],f32>, !torch.vtensor<[8,3,3,3],f32>, !torch.vtensor<[8],f32>) -> !torch.vtensor<[?,8,4,4],f32>  loc("conv")
    %11 = torch.operator "onnx.Relu"(%10) {qpipe.names = ["relu1_out"]} : (!torch.vtensor<[?,8,4,4],f32>) -> !torch.vtensor<[?,8,4,4],f32>  loc("relu1")
    %12 = torch.operator "onnx.MaxPool"(%11) {qpipe.names = ["pool_out"], torch.onnx.kernel_shape = [2 : si64, 2 : si64], torch.onnx.strides = [2 : si64, 2 : si64]} : (!torch.vtensor<[?,8,4,4],f32>) -> !torch.vtensor<[?,8,2,2],f32>  loc("pool")
    %13 = torch.operator "onnx.Flatten"(%12) {qpipe.names = ["flatten3_out"]} : (!torch.vtensor<[?,8,2,2],f32>) -> !torch.vtensor<[?,32],f32>  loc("flatten3")
    %14 = torch.operator "onnx.Gather"(%4, %arg1) {qpipe.names = ["embed_out"]} : (!torch.vtensor<[12,32],f32>, !torch.vtensor<[?],si64>) -> !torch.vtensor<[?,32],f32>  loc("embed")
    %15 = torch.operator "onnx.Add"(%13, %14) {qpipe.names = ["add5_out"]} : (!torch.vtensor<[?,32],f32>, !torch.vtensor<[?,32],f32>) -> !torch.vtensor<[?,32],f32>  loc("add5")
    %16 = torch.operator "onnx.LayerNormalization"(%15, %5, %6) {qpipe.names = ["norm_out"]} : (!torch.vtensor<[?,32],f32>, !torch.vtensor<[32],f32>, !torch.vtensor<[32],f32>) -> !torch.vtensor<[?,32],f32>  loc("norm")
    %17 = torch.operator "onnx.Gemm"(%16, %8, %9) {qpipe.names = ["y"]} : (!torch.vtensor<[?,32],f32>, !torch.vtensor<[32,32],f32>, !torch.vtensor<[32],f32>) -> !torch.vtensor<[?,32],f32>  loc("dense")
    return %17 : !torch.vtensor<[?,32],f32>
  }
}
