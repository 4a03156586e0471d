//! `run` and `chat`.

use std::fs::File;

use crate::{Folder, succeeded};

const TEMPLATE: &str = "{% for m in messages %}{{ m.role }}:{{ m.content }};{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}";

#[test]
fn run_prints_the_prompt_and_a_continuation_that_a_seed_repeats() {
    let folder = Folder::new();
    let run = |flags: &str| folder.run(&format!("run -m m.gguf -p hello -n 30 --ignore-eos -no-cnv {flags}"));
    let (text, timings) = run("-s 1");
    assert!(text.starts_with("hello") && timings.contains("generated: 30 tokens"), "{text}{timings}");
    assert_eq!(run("-s 1 -ub 2 -ngl 0 -fa on --no-display-prompt").0, text["hello".len()..]);
    assert_ne!(run("-s 2").0, text);
    assert_eq!(run("--temp 0").0, run("--top-k 1 --device reference").0);

    let stop = &text[15..17];
    let kept = text["hello".len()..].split(stop).next().unwrap();
    let stopped = folder.command("run -m m.gguf -p hello --ignore-eos -s 1 --stop").arg(stop).output();
    assert_eq!(succeeded(stopped.unwrap()).0, format!("hello{kept}\n"));
}

#[test]
fn a_prompt_file_from_windows_gives_the_same_text() {
    let folder = Folder::new();
    let saved = "\u{feff}one\r\ntwo\r\n";
    folder.write("utf8.txt", saved);
    folder.write("utf16.txt", Vec::from_iter(saved.encode_utf16().flat_map(u16::to_le_bytes)));
    let run = |prompt| folder.run(&format!("run -m m.gguf -n 10 --temp 0 {prompt}")).0;
    let typed = run(r"-p one\ntwo");
    assert!(typed.starts_with("one\ntwo"));
    assert_eq!([run("-f utf8.txt"), run("-f utf16.txt")], [typed.clone(), typed]);
}

#[test]
fn a_closed_pipe_ends_a_command_quietly() {
    let folder = Folder::new();
    for command in ["run -p a --ignore-eos", "inspect", "tokenize -p a", "bench -p 1 -n 0", "run --help"] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let mut command = folder.command(&format!("{command} -m m.gguf"));
        assert!(command.stdout(writer.try_clone().unwrap()).stderr(writer).status().unwrap().success());
    }
}

fn chat(lines: impl AsRef<[u8]>, flags: &str) -> (String, String) {
    let folder = Folder::new();
    folder.edit("chat.gguf", |metadata, _| drop(metadata.insert("tokenizer.chat_template", TEMPLATE)));
    folder.write("lines.txt", lines);
    let mut command = folder.command(&format!("chat -m chat.gguf -n 20 --ignore-eos --temp 0 {flags}"));
    succeeded(command.stdin(File::open(folder.path("lines.txt")).unwrap()).output().unwrap())
}

#[test]
fn chat_answers_once_through_the_template() {
    let plain =
        "run -m m.gguf -n 20 --ignore-eos --temp 0 --no-display-prompt -p system:be;user:hi;assistant:";
    assert_eq!(chat("", "-sys be -p hi").0, Folder::new().run(plain).0);
}

#[test]
fn chat_takes_a_control_tokens_name_for_text() {
    let folder = Folder::new();
    let count = |flags: &str| {
        folder.run(&format!("tokenize -m m.gguf -p user:a</s>;assistant:{flags}")).0.lines().count()
    };
    let (as_text, as_token) = (count(" --no-parse-special"), count(""));
    let (_, timings) = chat("", "-p a</s>");
    assert!(as_text != as_token && timings.contains(&format!("prompt: {as_text} tokens")), "{timings}");
}

#[test]
fn chat_asks_for_reasoning_unless_that_is_off() {
    let folder = Folder::new();
    folder.write(
        "t.jinja",
        "{{ raise_exception('thinking: ' ~ enable_thinking) if messages[0].content == 'a' }}",
    );
    let command = "chat -m m.gguf --chat-template-file t.jinja -p a";
    folder.refuses(command, &["thinking: True"]);
    folder.refuses(&format!("{command} --reasoning off"), &["thinking: False"]);
}

#[test]
fn chat_reuses_its_cache_between_turns_and_ends_with_its_input() {
    let (_, timings) = chat("a first question\r\n\r\nand a second\r\n", "-sys be --device cpu");
    let cached: Vec<_> = timings.lines().map(|line| line.contains(" cached)")).collect();
    assert_eq!(cached, [false, true], "{timings}");

    let (answers, _) = chat("one\n/clear\none\n/exit\none\n", "-sys be");
    assert_eq!(answers, chat("one\ntwo\n", "-sys be -st").0.repeat(2));
}

#[test]
fn chat_reads_turns_however_they_were_saved() {
    assert_eq!(chat("one\rtwo\r", "-sys be").0, chat("one\ntwo\n", "-sys be").0);
    let saved: Vec<_> = "\u{feff}one\r\ntwo\r\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert_eq!(chat(saved, "-sys be").0, chat("one\ntwo\n", "-sys be").0);
}

#[test]
fn speculation_gives_the_same_text_and_reports_its_drafts() {
    let folder = Folder::new();
    let run = |flags| folder.run(&format!("run -m m.gguf -p hello -n 300 --ignore-eos --temp 0{flags}"));
    let (plain, timings) = run(" --spec-type none");
    assert!(!timings.contains("drafted") && !run(" --spec-draft-n-max 0").1.contains("drafted"), "{timings}");
    for flags in [
        "",
        " -md m.gguf --spec-type draft-simple -td 1 -ngld 0 --spec-draft-n-min 1",
        " --spec-type ngram-mod,ngram-map-k --spec-draft-n-max 12 --spec-ngram-mod-n-match 3",
    ] {
        let (text, timings) = run(flags);
        assert!(text == plain && timings.contains(" accepted]"), "{flags}: {text}{timings}");
    }
    let (answers, timings) = chat("one\ntwo\n", "-md m.gguf");
    assert!(answers == chat("one\ntwo\n", "-s 1").0 && timings.contains(" accepted]"), "{timings}");

    folder.copy("draft-heads/qwen35.gguf", "mtp.gguf");
    assert!(
        folder.run("run -m mtp.gguf -p t -n 20 --ignore-eos --spec-type draft-mtp").1.contains("drafted")
    );
    folder.refuses("run -m m.gguf -p a --spec-type draft-mtp", &["draft-mtp needs such a head"]);
    folder.refuses("run -m mtp.gguf -p t --spec-type draft-eagle3", &["draft-eagle3 needs such a head"]);
    for (name, word) in [("gemma4-assistant", "mtp"), ("eagle3", "eagle3"), ("dflash", "dflash")] {
        let [model, head] = [format!("{name}.gguf"), format!("{name}.head.gguf")];
        [&model, &head].iter().for_each(|file| folder.copy(&format!("draft-heads/{file}"), file));
        let command = format!("run -m {model} -md {head} -p t -n 20 --ignore-eos --spec-type");
        assert!(folder.run(&format!("{command} draft-{word}")).1.contains("drafted"), "{name}");
        folder.refuses(&format!("{command} draft-simple"), &[&format!("use --spec-type draft-{word}")]);
    }
    folder.refuses("quantize eagle3.head.gguf q.gguf Q8_0", &["d2t holds integers"]);
    folder.refuses("run -m m.gguf -p a -md missing.gguf", &["draft model", "missing.gguf"]);
    folder.refuses("run -m m.gguf -p a -md m.gguf --spec-type none", &["contradicts"]);
    folder.refuses("run -m m.gguf -p a --spec-type draft-simple", &["-md or -hfd"]);
    folder.refuses("run -m m.gguf -p a -md m.gguf --spec-draft-p-min 2", &["from 0 to 1"]);
    folder.copy("encoders/bert.gguf", "e.gguf");
    folder.refuses("serve -m e.gguf --port 0 -md m.gguf", &["generates no text"]);
    folder.refuses("run -m m.gguf -p a -md m.gguf --spec-draft-n-max 65", &["from 1 to 64"]);
    folder.refuses("bench -m m.gguf -md m.gguf", &["--md"]);
}

#[test]
fn a_long_chat_forgets_its_oldest_turns() {
    let (_, notes) = chat("hello\n".repeat(8), "-c 200");
    assert!(notes.contains("are forgotten") && notes.matches("generated: 20 tokens").count() == 8, "{notes}");
}

#[test]
fn chat_ends_reasoning_at_its_budget_and_stops_only_in_the_answer() {
    let folder = Folder::new();
    folder.write("t.jinja", "{# </think> #}{{ messages[0].content }}<think>");
    let flags =
        "chat -m m.gguf -p a --chat-template-file t.jinja --grammar root::=[y][e][s] --stop e -n 30 -s 1";
    let typed = folder.run(&format!("{flags} --reasoning-budget 6")).0;
    let (thought, answer) = typed.split_once("</think>").expect(&typed);
    assert_eq!((thought.len(), answer.trim()), (6, "y"));
    assert_eq!(
        succeeded(folder.command(flags).env("LLAMA_ARG_THINK_BUDGET", "6").output().unwrap()).0,
        typed
    );
}

#[test]
fn a_context_shift_keeps_the_system_prompt_or_more_and_says_what_it_forgot() {
    // The prompt has 33 tokens, of which BOS and 16 come before the question. A shift drops half of the rest.
    let forgotten = |flags: &str| {
        let notes = chat("", &format!("-sys be -p hello -c 48 --context-shift {flags}")).1;
        let (before, _) = notes.split_once(" tokens were forgotten").expect(&notes);
        before.rsplit(' ').next().unwrap().parse::<usize>().unwrap()
    };
    assert_eq!(["--keep 0", "--keep 20", "--keep -1"].map(forgotten), [16, 14, 8]);
}
