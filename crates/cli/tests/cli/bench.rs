use serde_json::{Value, json};

use crate::Folder;

fn rows(folder: &Folder, flags: &str) -> Vec<Value> {
    let (lines, _) = folder.run(&format!("bench -t 1 -r 2 -o jsonl {flags}"));
    lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn columns(rows: &[Value], keys: &[&str]) -> Value {
    rows.iter().map(|row| Value::from_iter(keys.iter().map(|key| row[key].clone()))).collect()
}

#[test]
fn every_combination_runs_in_llama_benchs_order_with_its_resolved_micro_batch() {
    let rows = rows(&Folder::new(), "-m m.gguf -p 8,40 -n 4 -pg 5,3 -b 2,32");
    let expected = json!([
        [2, 8, 0, 2],
        [2, 40, 0, 2],
        [2, 0, 4, 2],
        [2, 5, 3, 2],
        [32, 8, 0, 8],
        [32, 40, 0, 32],
        [32, 0, 4, 4],
        [32, 5, 3, 8]
    ]);
    assert_eq!(columns(&rows, &["n_batch", "n_prompt", "n_gen", "n_ubatch"]), expected);
}

#[test]
fn an_automatic_micro_batch_is_the_cpus_and_an_explicit_one_passes() {
    let rows = rows(&Folder::new(), "-m m.gguf -p 600 -n 0 -ub auto,7,550,4096 -r 1 --no-warmup");
    assert_eq!(columns(&rows, &["n_ubatch"]), json!([[512], [7], [550], [600]]));
}

#[test]
fn parallel_rates_are_sums_and_no_plan_is_built_while_timed() {
    let folder = Folder::new();
    folder.copy("fixtures/qwen35.gguf", "recurrent.gguf");
    folder.copy("fixtures/gemma2.gguf", "windowed.gguf");
    let rows = rows(&folder, "-m recurrent.gguf,windowed.gguf -p 0 -n 4 -d 50 -np 1,3");
    let expected = json!([[1, 50, 0, 0], [3, 50, 0, 0], [1, 50, 0, 0], [3, 50, 0, 0]]);
    assert_eq!(columns(&rows, &["n_parallel", "n_depth", "plans_built", "graph_launches"]), expected);
    for row in rows {
        let tokens = row["samples_ts"][1].as_f64().unwrap() * row["samples_ns"][1].as_f64().unwrap() / 1e9;
        assert_eq!(tokens.round(), 4.0 * row["n_parallel"].as_f64().unwrap());
    }
}

#[test]
fn cache_types_are_reported() {
    let folder = Folder::new();
    let rows = rows(&folder, "-m m.gguf -p 4 -n 0 -ctv q8_0");
    assert_eq!(columns(&rows, &["type_k", "type_v"]), json!([["f16", "q8_0"]]));
    let table = folder.run("bench -m m.gguf -t 1 -r 1 -p 4 -n 0 -ctk q8_0").0;
    assert!(table.contains("| type_k |") && !table.contains("type_v"), "{table}");
}

#[test]
fn each_format_is_well_formed_and_a_file_name_stays_text() {
    let folder = Folder::new();
    folder.copy("fixtures/llama.gguf", "=it's.gguf");
    let print = |format| folder.run(&format!("bench -m =it's.gguf -t 1 -r 1 -p 4 -n 2 -d 3 -o {format}")).0;

    let table = print("md");
    assert!(table.contains(" pp4 @ d3 |") && table.contains(" tg2 @ d3 |") && table.contains("\n\nbuild: "));
    let list: Vec<Value> = serde_json::from_str(&print("json")).unwrap();
    assert_eq!(
        columns(&list, &["model_filename", "backends"]),
        json!([["=it's.gguf", "CPU"], ["=it's.gguf", "CPU"]])
    );
    let csv = print("csv");
    let lines: Vec<_> = csv.lines().collect();
    assert_eq!((lines.len(), lines[0].split(',').count()), (3, lines[1].split("\",\"").count()));
    assert!(lines[1].contains("\"'=it's.gguf\""));
    assert_eq!(print("sql").matches("'=it''s.gguf'").count(), 2);
}

#[test]
fn placements_are_lists_and_each_split_says_what_went_where() {
    let folder = Folder::new();
    folder.copy("fixtures/qwen3moe.gguf", "experts.gguf");
    let flags = "-m experts.gguf --device reference -p 4 -n 0 -ngl all,1 -ncmoe 0,2";
    assert_eq!(columns(&rows(&folder, flags), &["n_cpu_moe"]), json!([[0], [2], [0], [2]]));
    let (_, notes) = folder.run(&format!("bench -t 1 -r 1 {flags}"));
    assert_eq!(notes.matches("note: the CPU has").count(), 3, "{notes}");
    assert_eq!(notes.matches("and 1 of 2 layers").count(), 2, "{notes}");
}
