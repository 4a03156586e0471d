use std::path::Path;

use dacapo_gguf::{BlockType, Gguf, Metadata, Tensor};
use dacapo_graph::{Builder, Reference, Weight};
use dacapo_quantize::{Collector, Imatrix, Options, Recipe};

use crate::random;

const EXPERTS: &str = "blk.0.ffn_up_exps.weight";
const ROUTER: &str = "blk.0.ffn_gate_inp.weight";

/// Token `t` is `t + 1` in column `t`, and the router sends it to expert `t`. There is no token for expert 2.
fn model() -> Gguf {
    let diagonal = |rows: usize| {
        (0..rows * 32).map(|i| if i / 32 == i % 32 { (i / 32 + 1) as f32 } else { 0.0 }).collect()
    };
    let tensors: [(_, &[usize], Vec<f32>); 4] = [
        ("token_embd.weight", &[2, 32], diagonal(2)),
        (ROUTER, &[3, 32], diagonal(3)),
        (EXPERTS, &[3, 32, 32], random(1, 3 * 32 * 32)),
        ("output.weight", &[2, 32], diagonal(2)),
    ];
    Gguf::new(
        Metadata::new(),
        tensors.map(|(name, shape, values)| Tensor::from_f32(name, shape, BlockType::F32, &values)).into(),
    )
}

fn collect(file: &Gguf) -> Imatrix {
    let [table, router, experts, head] = [0, 1, 2, 3].map(|index| Weight::new(&file.tensors()[index]));
    let builder = Builder::default();
    let x = builder.lookup(&table);
    let graph = builder.finish(x.expert_matmul(&experts, x.matmul(&router).top_k(1)).matmul(&head)).unwrap();
    let mut collector = Collector::new(&Reference, file, graph, 3).unwrap();
    [[0, 1, 1], [1, 0, 1]].iter().for_each(|chunk| collector.add(chunk).unwrap());
    collector.finish()
}

fn importance(path: &Path) -> Result<Vec<f32>, String> {
    let options = Options {
        imatrix: Some(Imatrix::open(path).map_err(|error| error.to_string())?),
        ..Options::default()
    };
    let model = model();
    let mut recipe =
        Recipe::new(&model, "Q4_0".parse().unwrap(), &options).map_err(|error| error.to_string())?;
    Ok(recipe.choices.remove(2).importance.unwrap())
}

#[test]
fn each_expert_sums_the_squares_of_its_own_tokens() {
    let (imatrix, folder) = (collect(&model()), tempfile::tempdir().unwrap());
    let path = folder.path().join("imatrix.gguf");
    imatrix.save(&path).unwrap();
    assert_eq!(Imatrix::open(&path).unwrap(), imatrix);
    assert_eq!((imatrix.chunks, imatrix.unseen_experts()), (2, (1, 3)));

    let file = Gguf::open(&path).unwrap();
    let stored = |name: &str, suffix: &str| file.tensor(&format!("{name}.{suffix}")).unwrap().to_f32();
    let mut sums = [0.0; 96];
    (sums[0], sums[33]) = (2.0, 16.0);
    assert_eq!((stored(EXPERTS, "in_sum2"), stored(EXPERTS, "counts")), (sums.into(), vec![2.0, 4.0, 0.0]));
    assert_eq!(
        (&stored(ROUTER, "in_sum2")[..3], stored(ROUTER, "counts")),
        (&[2.0, 16.0, 0.0][..], vec![6.0])
    );
    assert_eq!(file.tensors().len(), 4);

    let importance = importance(&path).unwrap();
    assert_eq!([0, 1, 33, 64].map(|column| importance[column]), [32.0, 1e-4, 32.0, 1.0]);
}

#[test]
fn the_older_format_is_read_and_damage_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let read = |bytes: &[u8]| {
        std::fs::write(folder.path().join("imatrix.dat"), bytes).unwrap();
        importance(&folder.path().join("imatrix.dat"))
    };
    let dat = |name: &str, values: &[f32]| {
        let number = |number: usize| (number as u32).to_le_bytes();
        let values_bytes: Vec<_> = values.iter().flat_map(|value| value.to_le_bytes()).collect();
        [&number(1), &number(name.len()), name.as_bytes(), &number(7), &number(values.len()), &values_bytes]
            .concat()
    };
    let whole = dat(EXPERTS, &[2.0, 6.0].repeat(48));
    assert_eq!(read(&whole).unwrap(), [0.5, 1.5].repeat(48));
    assert!((0..whole.len()).all(|len| read(&whole[..len]).is_err()));
    for (bytes, words) in [
        (dat(EXPERTS, &[1.0; 32]), "has 32 values for blk.0.ffn_up_exps.weight, which needs 96"),
        (dat("other", &[1.0; 96]), "names none"),
        (dat(EXPERTS, &[f32::NAN; 96]), "is damaged"),
        (dat(EXPERTS, &[]), "is damaged"),
    ] {
        assert!(read(&bytes).unwrap_err().contains(words), "{words}");
    }
}
