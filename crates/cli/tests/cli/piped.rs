//! Text on standard input, for `chat` and `run`.

use std::fs::File;
use std::io::{Seek, SeekFrom, Write};
use std::process::Stdio;

use crate::{Folder, succeeded};

const RUN: &str = "run -m m.gguf -n 1 --temp 0";

fn with_input(folder: &Folder, arguments: &str, input: impl Into<Stdio>) -> (String, String) {
    succeeded(folder.command(arguments).stdin(input).output().unwrap())
}

fn pipe_with(text: &str) -> std::io::PipeReader {
    let (reader, mut writer) = std::io::pipe().unwrap();
    writer.write_all(text.as_bytes()).unwrap();
    reader
}

#[test]
fn piped_text_goes_before_the_prompt() {
    let folder = Folder::new();
    folder.write("t.jinja", "{% for m in messages %}{{ m.role }}:{{ m.content }};{% endfor %}");
    folder.write("question.txt", "why\n");
    let chat = "chat -m m.gguf --chat-template-file t.jinja -n 20 --ignore-eos --temp 0";
    let typed = folder.run(&format!(r"{chat} -p one\ntwo\n\nwhy")).0;
    assert_ne!(typed, folder.run(&format!("{chat} -p why")).0);
    for flag in ["-p why", "-f question.txt"] {
        assert_eq!(with_input(&folder, &format!("{chat} {flag}"), pipe_with("one\r\ntwo\r\n")).0, typed);
    }
    for (flags, prompt) in [(" -p why", "text\n\nwhy"), ("", "text"), (" -f -", "text")] {
        let expected = succeeded(folder.command(RUN).args(["-p", prompt]).output().unwrap()).0;
        assert_eq!(with_input(&folder, &format!("{RUN}{flags}"), pipe_with("text\n")).0, expected);
    }
}

#[test]
fn a_file_is_read_unless_a_shells_loop_is_reading_it() {
    let folder = Folder::new();
    folder.write("lines.txt", "one\ntwo\n");
    let (command, mut file) = (format!("{RUN} -p why"), File::open(folder.path("lines.txt")).unwrap());
    assert!(with_input(&folder, &command, file.try_clone().unwrap()).0.starts_with("one\ntwo\n\nwhy"));
    file.seek(SeekFrom::Start(4)).unwrap();
    assert!(with_input(&folder, &command, file.try_clone().unwrap()).0.starts_with("why"));
    assert_eq!(file.stream_position().unwrap(), 4);
}

#[test]
#[cfg(target_os = "linux")]
fn a_pipe_that_the_caller_left_open_is_not_waited_for() {
    let (reader, _writer) = std::io::pipe().unwrap();
    let (text, notes) = with_input(&Folder::new(), &format!("{RUN} -p why"), reader);
    assert!(text.starts_with("why") && notes.contains("open but silent"), "{text}{notes}");
}

#[test]
#[cfg(target_os = "linux")]
fn a_slow_command_of_a_pipeline_is_waited_for() {
    let folder = Folder::new();
    // The writer holds its text back until dacapo has said something, which it does only after it has decided.
    let writer = "(until [ -s notes ]; do sleep 0.2; done; echo text)";
    let script = format!("{writer} | (\"$0\" {RUN} --device cpu -t 1 -p why 2>notes; true)");
    let mut shell = std::process::Command::new("sh");
    shell.args(["-c", &script, env!("CARGO_BIN_EXE_dacapo")]).current_dir(folder.path(""));
    assert!(succeeded(shell.output().unwrap()).0.starts_with("text\n\nwhy"));
}
