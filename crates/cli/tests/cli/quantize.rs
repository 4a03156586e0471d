use dacapo_gguf::{BlockType, Gguf, Tensor};

use crate::Folder;

#[test]
fn a_model_is_calibrated_quantized_and_run() {
    let folder = Folder::new();
    folder.copy("perplexity.txt", "text");
    folder.run("imatrix -m m.gguf -f text -c 32 --chunks 3");
    folder.run("quantize --imatrix imatrix.gguf m.gguf guided.gguf q4_0");
    folder.run("quantize m.gguf Q4_0 1");
    folder.run("quantize m.gguf plain.gguf 2 3");
    assert!(folder.read("ggml-model-Q4_0.gguf") == folder.read("plain.gguf"));

    let [plain, guided] = ["plain.gguf", "guided.gguf"].map(|name| Gguf::open(folder.path(name)).unwrap());
    let [before, after] = [&plain, &guided].map(|file| file.tensor("blk.0.attn_q.weight").unwrap());
    assert!(after.block_type == BlockType::Q4_0 && before != after);
    assert_eq!(guided.metadata().get("quantize.imatrix.chunks_count").unwrap(), Some(3));
    assert_eq!(guided.metadata().get("general.file_type").unwrap(), Some(2));
    folder.run("run -m guided.gguf -p hello -n 2");

    folder.refuses("quantize plain.gguf again.gguf q8_0", &["already", "--allow-requantize"]);
    let (listing, _) = folder.run("quantize --allow-requantize --dry-run plain.gguf again.gguf q8_0");
    assert!(listing.contains("q4_0 -> q8_0") && !folder.path("again.gguf").exists(), "{listing}");
}

#[test]
fn an_importance_matrix_is_of_the_model_as_the_flags_change_it() {
    let folder = Folder::new();
    folder.write("text", "a fugue in four voices");
    let model = Gguf::open(folder.path("m.gguf")).unwrap();
    let write_adapter = |name: &str, weight: &str| {
        let [a, b] = dacapo_models::adapter::factor_names(weight);
        let shape = &model.tensor(weight).unwrap().shape;
        let factors = [(a, [1, shape[1]]), (b, [shape[0], 1])].map(|(name, shape)| {
            let values: Vec<_> = (0..shape[0] * shape[1]).map(|index| (index as f32).sin()).collect();
            Tensor::from_f32(name, shape, BlockType::F32, &values)
        });
        dacapo_gguf::write(folder.path(name), &dacapo_models::adapter::metadata("llama", 1), &factors)
            .unwrap();
    };
    write_adapter("up.gguf", "blk.0.ffn_up.weight");
    write_adapter("head.gguf", "output.weight");
    let sums = |flags: &str| {
        folder.run(&format!("imatrix -m m.gguf -f text -c 16{flags}"));
        let file = Gguf::open(folder.path("imatrix.gguf")).unwrap();
        ["ffn_up", "ffn_down"]
            .map(|name| file.tensor(&format!("blk.0.{name}.weight.in_sum2")).unwrap().to_f32())
    };
    let near = |a: &[f32], b: &[f32]| a.iter().zip(b).all(|(a, b)| (a - b).abs() <= 1e-4 * a.abs());
    let [up, down] = sums("");
    // An adapter changes only what comes after it.
    let adapted = sums(" --lora up.gguf");
    assert!(near(&adapted[0], &up) && !near(&adapted[1], &down));
    assert!(near(&sums(" --lora-scaled up.gguf:0")[1], &down) && near(&sums(" --lora head.gguf")[1], &down));
    folder.refuses("imatrix -m m.gguf -f text -c 16 --device reference -ngl 1", &["whole model", "-ngl"]);
}

#[test]
fn mistakes_are_named_and_leave_no_file() {
    let folder = Folder::new();
    folder.write("text", "too short");
    folder.edit("nan.gguf", |_, tensors| {
        let last = tensors.iter_mut().rfind(|tensor| tensor.shape.len() == 2).unwrap();
        *last = Tensor::from_f32(
            &last.name,
            &last.shape[..],
            BlockType::F32,
            &vec![f32::NAN; last.weight_count()],
        );
    });
    folder.edit("tied.gguf", |_, tensors| tensors.retain(|tensor| tensor.name != "output.weight"));
    for (arguments, words) in [
        ("quantize --output-tensor-type f16 --token-embedding-type q8_0 tied.gguf out.gguf q4_0", "one type"),
        ("quantize m.gguf out.gguf", "give a type"),
        ("quantize m.gguf out.gguf iq2_xs", "Q4_K_M"),
        ("quantize m.gguf out.gguf q4_0 many", "count of threads"),
        ("quantize m.gguf ./m.gguf q4_0", "another name"),
        ("quantize m.gguf none/out.gguf q4_0", "its folder"),
        ("quantize nan.gguf out.gguf q4_0", "holds NaN"),
        ("quantize --tensor-type attn_v m.gguf out.gguf q4_0", "REGEX=TYPE"),
        ("quantize --tensor-type attn_w=q8_0 m.gguf out.gguf q4_0", "attn_w=q8_0 matches no matrix"),
        ("quantize --tensor-type attn_norm=q8_0 m.gguf out.gguf q4_0", "matches no matrix"),
        ("quantize --imatrix m.gguf m.gguf out.gguf q4_0", "no entries"),
        ("quantize --imatrix text m.gguf out.gguf q4_0", "neither"),
        ("imatrix -m m.gguf -f text -o out.gguf", "longer text"),
        ("imatrix -m m.gguf -f text -o m.gguf", "another name"),
    ] {
        folder.refuses(arguments, &[words]);
    }
    assert!(!folder.path("out.gguf").exists());
}
