//! llama.cpp spells many flags with one dash and several letters, as in `-ub`, which clap cannot.
//! Such a flag is declared as an `alias`; here it is translated for clap, and back for people.

use std::ffi::OsString;
use std::io::Write;
use std::process::ExitCode;

use clap::error::ErrorKind;
use clap::{Arg, Command, Parser};

/// Longer aliases are other long names, which the help does not show.
const MAX_SHORT_ALIAS: usize = 6;

/// Parses the command line, or prints help or a mistake and returns the status to exit with.
pub fn parse<T: Parser>(arguments: impl Iterator<Item = OsString>) -> Result<T, ExitCode> {
    let command = T::command().mut_subcommands(|command| command.args_override_self(true).mut_args(adapt));
    let arguments = with_double_dashes(&command, arguments);
    let parse = |command: Command| T::from_arg_matches(&command.try_get_matches_from(&arguments)?);
    let parsed = parse(command.clone()).or_else(|error| match error.kind() {
        ErrorKind::ArgumentConflict => {
            parse(command.mut_subcommands(|command| command.mut_args(without_preset_model))).or(Err(error))
        }
        _ => Err(error),
    });
    parsed.map_err(|error| {
        let text = error.render().to_string();
        if error.use_stderr() {
            report!("{}", text.trim_end());
            return ExitCode::FAILURE;
        }
        let _ = std::io::stdout().write_all(text.as_bytes());
        ExitCode::SUCCESS
    })
}

/// Names a flag's one-dash spelling in its help, and lets its value be a negative number.
fn adapt(flag: Arg) -> Arg {
    let short = flag.get_all_aliases().into_iter().flatten().find(|alias| alias.len() <= MAX_SHORT_ALIAS);
    let help = short.zip(flag.get_help()).map(|(short, help)| format!("(-{short}) {help}"));
    let takes_value = flag.get_action().takes_values();
    let flag = flag.allow_negative_numbers(takes_value).hide_env_values(takes_value);
    if let Some(help) = help { flag.help(help) } else { flag }
}

/// A typed `-m` or `-hf` overrides the other's variable, where clap would see a conflict.
fn without_preset_model(flag: Arg) -> Arg {
    if matches!(flag.get_long(), Some("model" | "hf-repo")) { flag.env(None) } else { flag }
}

fn with_double_dashes(command: &Command, arguments: impl Iterator<Item = OsString>) -> Vec<OsString> {
    let mut arguments: Vec<_> = arguments.collect();
    let Some(subcommand) = arguments.get(1).and_then(|name| command.find_subcommand(name)) else {
        return arguments;
    };
    let mut rest = arguments.iter_mut().skip(2).take_while(|argument| *argument != "--");
    while let Some(argument) = rest.next() {
        let Some(text) = argument.to_str().and_then(|text| text.strip_prefix('-')) else { continue };
        let (name, value) = text.split_once('=').map_or((text, None), |(name, value)| (name, Some(value)));
        let name = name.trim_start_matches('-');
        let flag = subcommand.get_arguments().find(|flag| is_named(flag, name));
        let has_next = value.is_none() && flag.is_some_and(|flag| flag.get_action().takes_values());
        // An unknown `-ngld` is reported whole, and not as `-n gld`.
        let is_word = name.len() > 1 && name.bytes().all(|byte| byte.is_ascii_alphabetic() || byte == b'-');
        if is_word && !text.starts_with('-') {
            *argument = format!("--{text}").into();
        }
        if has_next {
            rest.next();
        }
    }
    arguments
}

fn is_named(flag: &Arg, name: &str) -> bool {
    let aliases = flag.get_all_aliases().unwrap_or_default();
    flag.get_long() == Some(name) || aliases.contains(&name) || name.chars().eq(flag.get_short())
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;

    #[test]
    fn flags_are_translated_and_values_are_not() {
        let command = crate::Command::command();
        let typed = "dacapo run -ub 8 -p -ub -n -1 -no-cnv -ngl=0 --top-k 3 -t4 -ngld 1";
        let translated = with_double_dashes(&command, typed.split(' ').map(OsString::from));
        let expected = "dacapo run --ub 8 -p -ub -n -1 --no-cnv --ngl=0 --top-k 3 -t4 --ngld 1";
        assert_eq!(translated, expected.split(' ').collect::<Vec<_>>());
        command.debug_assert();
    }
}
