//! llama.cpp's flags act, earn a note, or are refused by name.

use crate::Folder;

const RUN: &str = "run -m m.gguf -p hello -n 40 --ignore-eos -s 1";

#[test]
fn flags_that_only_tune_share_one_note_and_stay_out_of_the_help() {
    let folder = Folder::new();
    let tuning = "--no-mmap --mlock --prio 2 -nkvo --log-file log.txt --color";
    let (text, notes) = folder.run(&format!("{RUN} {tuning} -mg 0 -e -no-cnv --device cpu"));
    assert_eq!(text, folder.run(RUN).0);
    let notes = Vec::from_iter(notes.lines().filter(|line| line.starts_with("note: ")));
    assert!(notes.len() == 1 && !notes[0].contains("-mg"), "{notes:?}");
    let help = folder.run("run --help").0;
    for flag in tuning.split(' ').filter(|word| word.starts_with('-')) {
        assert!(notes[0].contains(flag) && !help.contains(flag), "{flag}");
    }
}

#[test]
fn what_is_absent_or_wrong_is_refused_with_a_remedy() {
    let folder = Folder::new();
    folder.write("blank.txt", "\n# none yet\n");
    let cases: [(&str, &[&str]); 17] = [
        ("run -p a --rpc a:1 -ncffn 1", &["--rpc", "--master-addr", "-ncffn", "automatic"]),
        ("run -p a --control-vector-layer-range 1 2", &["--control-vector-layer-range", "--lora"]),
        ("run -p a --numa", &["--numa TYPE"]),
        ("run -p a --samplers top_k;beam", &["beam", "top_p (p)"]),
        ("run -p a --mirostat 3", &["mirostat is 3", "0 to 2"]),
        ("run -p a -l 5", &["15043+1"]),
        ("run -p a -l 64+1", &["token 64", "vocabulary"]),
        ("run -p a --yarn-ext-factor 0.5", &["0 or 1"]),
        ("run -p a --rope-scaling none --rope-scale 2", &["linear or yarn"]),
        ("run -p a -ot attn=CPU", &["blk.0.attn", "-ngl"]),
        ("run -p a -ot exps=CUDA1", &["-ts"]),
        ("chat -no-cnv -sys a", &["-sys", "-no-cnv", "drop one"]),
        ("chat --chat-template-kwargs {a:1}", &["JSON object"]),
        (r#"chat --chat-template-kwargs {"enable_thinking":"false"}"#, &["without quotes"]),
        ("serve --api-key-file blank.txt", &["blank.txt", "no key"]),
        ("serve --ssl-cert-file blank.txt", &["--ssl-key-file"]),
        ("serve --ssl-cert-file blank.txt --ssl-key-file blank.txt", &["BEGIN CERTIFICATE"]),
    ];
    for (command, words) in cases {
        folder.refuses(&format!("{command} -m m.gguf"), words);
    }
    folder.refuses_under(
        &[("HF_HUB_OFFLINE", "0"), ("HF_ENDPOINT", "http://127.0.0.1:0")],
        "run -p a -hf some/one --offline",
        &["--offline"],
    );
}

#[test]
fn each_sampler_changes_the_text_and_keeps_it_under_drafts() {
    let folder = Folder::new();
    let text = |flags: &str| folder.run(&format!("{RUN} --deterministic --temp 1.5 {flags}")).0;
    let mut texts = vec![text("--spec-type none")];
    for flags in [
        "--dry-multiplier 9 --dry-allowed-length 1",
        "--top-nsigma 0.5",
        "--typical 0.3",
        "--xtc-probability 1 --xtc-threshold 0.02",
        "--dynatemp-range 1.4 --dynatemp-exp 9",
        "--mirostat 1 --mirostat-ent 1",
        "--mirostat 2 --mirostat-ent 1 --mirostat-lr 0.5",
        "--samplers temperature;min_p",
        "-l 9+3",
    ] {
        let changed = text(&format!("{flags} --spec-type none"));
        assert!(!texts.contains(&changed) && changed == text(&format!("{flags} -md m.gguf")), "{flags}");
        texts.push(changed);
    }
    assert_eq!(text("--sampler-seq tm"), text("--samplers temperature;min_p"));
}

#[test]
fn rope_flags_act_as_the_keys_that_they_stand_for() {
    let folder = Folder::new();
    folder.copy("fixtures/qwen2.gguf", "m.gguf");
    folder.copy("fixtures/qwen2.json", "tokens.json");
    let logits = |flags: &str| {
        folder.run(format!("logits -m m.gguf --tokens tokens.json -o out.npy {flags}").trim_end());
        folder.read("out.npy")
    };
    let yarn = "scaling.type=str:yarn scaling.factor=float:4 scaling.original_context_length=int:32";
    let mut seen = vec![logits("")];
    assert!(
        logits("--rope-freq-base 0 --yarn-ext-factor -1 --yarn-attn-factor -1 --yarn-orig-ctx 0") == seen[0]
    );
    for (flags, keys) in [
        ("--rope-freq-base 50", "freq_base=float:50"),
        ("--rope-scaling linear --rope-freq-scale 0.25", "scaling.type=str:linear scaling.factor=float:4"),
        ("--yarn-attn-factor 1.5", "scaling.attn_factor=float:1.5"),
        ("--rope-scaling yarn --rope-scale 4 --yarn-orig-ctx 32", yarn),
        (
            "--rope-scaling yarn --rope-scale 4 --yarn-orig-ctx 32 --yarn-beta-fast 0.5 --yarn-beta-slow 0.01",
            &format!("{yarn} scaling.yarn_beta_fast=float:0.5 scaling.yarn_beta_slow=float:0.01"),
        ),
    ] {
        let (found, keys) = (logits(flags), keys.replace(' ', ",qwen2.rope."));
        assert!(
            !seen.contains(&found) && found == logits(&format!("--override-kv qwen2.rope.{keys}")),
            "{flags}"
        );
        seen.push(found);
    }
    let run = "run -m m.gguf -p a -n 1 -c 100000";
    assert!(folder.run(run).1.contains("is past"));
    assert!(
        !folder
            .run(&format!("{run} --rope-scaling yarn --rope-scale 4 --yarn-orig-ctx 25000"))
            .1
            .contains("is past")
    );
}

#[test]
fn patterns_of_experts_move_as_many_layers() {
    let folder = Folder::new();
    folder.copy("fixtures/qwen3moe.gguf", "m.gguf");
    let moved = |flags: &str| {
        let (_, notes) = folder.run(&format!("run -m m.gguf -p a -n 1 --device reference {flags}"));
        notes.lines().find(|line| line.starts_with("note: the CPU has")).map(String::from)
    };
    let [one, all] = ["-ncmoe 1", "-ncmoe all"].map(moved);
    assert!(one.is_some() && one != all);
    for (flags, expected) in [
        ("-cmoe", &all),
        ("-ot .ffn_.*_exps.=CPU", &all),
        (r"-ot blk\.1\.ffn_.*_exps=CPU", &one),
        (r"-ot blk\.1\.ffn_.*_exps=CPU -ncmoe 1", &all),
        ("-ot ffn_up_exps=CPU", &one),
        (r"-ot blk\.0\.=CUDA0,exps=CPU", &one),
        ("-ot absent=CPU", &None),
    ] {
        assert_eq!(moved(flags), *expected, "{flags}");
    }
}

#[test]
fn a_chats_template_gets_its_variables_and_a_flag_may_choose_the_command() {
    let folder = Folder::new();
    let text = |command: &str| {
        folder.run(&format!("{command} -m m.gguf -n 20 --ignore-eos --temp 0 --no-display-prompt")).0
    };
    let chat = "chat -p a --chat-template {{word}}{{enable_thinking|int}}{{reasoning_effort}}{{messages[0].content}}";
    for (flags, prompt) in [
        (r#"{"word":"fugue"}"#, "fugue1a"),
        (r#"{"enable_thinking":false} --reasoning-effort low"#, "0lowa"),
        (r#"{"enable_thinking":false} -rea on"#, "1a"),
    ] {
        assert_eq!(
            text(&format!("{chat} --chat-template-kwargs {flags}")),
            text(&format!("run -p {prompt}")),
            "{flags}"
        );
    }
    let marked = text(r"chat -no-cnv -p <|im_start|>user\na<|im_end|>\n<|im_start|>assistant\n");
    assert_eq!(text("run -p a --chat-template chatml"), marked);
    assert_eq!(folder.run("serve --list-devices").0.lines().count(), folder.run("devices").0.lines().count());
}
