//! From the methods' parameters to flags, and from a command line to a method's arguments.
//!
//! `clap` only splits the line and writes the help. Every value stays text until the library parses
//! and checks it, as it does Python's.

use std::{ffi::OsString, fmt::Write};

use clap::{
    Arg, ArgAction, ArgMatches, builder::PossibleValue, error::ErrorKind, parser::ValueSource,
    value_parser,
};
use residuum::{
    methods::{Command, Question, commands, shared_parameters},
    request::{Arguments, Given, Parameter, ValueKind},
};
use serde_json::Value;

const COMPLETIONS: &str = "completions";
const SHARED: &str = "Options that commands share";

/// What a command line asks for.
pub enum Asked {
    Method(&'static Command, Arguments),
    /// The script that is to be printed.
    Completions(Vec<u8>),
}

/// Parses the process's arguments. For help or a line that cannot be split, it prints that and exits.
pub fn parse() -> Asked {
    let mut parser = parser();
    let root = parser.get_matches_mut();
    // A shared flag may come before its command's name, so each level of the line may have some.
    let mut levels = vec![&root];
    let mut names = Vec::new();
    while let Some((name, inner)) = levels[names.len()].subcommand() {
        names.push(name);
        levels.push(inner);
    }
    let name = names.join(" ");
    let Some(command) = commands().iter().find(|command| command.name == name) else {
        if root.ids().any(|id| root.value_source(id.as_str()) == Some(ValueSource::CommandLine)) {
            parser.error(ErrorKind::UnknownArgument, "`completions` takes no flags").exit();
        }
        let shell = *levels[1]
            .get_one::<clap_complete::Shell>("shell")
            .expect("only `completions` is no method");
        // The generator panics if a write fails, so it writes to memory.
        let mut script = Vec::new();
        clap_complete::generate(shell, &mut parser, "residuum", &mut script);
        return Asked::Completions(script);
    };

    let mut arguments = Arguments::new();
    for (id, given) in levels.into_iter().flat_map(|matches| typed(matches, command)) {
        match (arguments.get_mut(id), given) {
            (None, given) => drop(arguments.insert(id.into(), given)),
            (Some(Given::List(earlier)), Given::List(later)) => earlier.extend(later),
            _ => parser
                .error(ErrorKind::ArgumentConflict, format!("--{} is given twice", long(id)))
                .exit(),
        }
    }
    Asked::Method(command, arguments)
}

/// The flags that were typed at one level of the line.
fn typed<'a>(
    matches: &'a ArgMatches,
    command: &'a Command,
) -> impl Iterator<Item = (&'a str, Given)> {
    let ids = matches
        .ids()
        .map(clap::Id::as_str)
        .filter(|id| matches.value_source(id) == Some(ValueSource::CommandLine));
    ids.map(|id| {
        // The library refuses a flag that the command does not take.
        let Some(parameter) = command.parameter(id) else { return (id, Given::Json(Value::Null)) };
        let value = |text: &std::ffi::OsStr| match parameter.kind {
            ValueKind::Switch => Given::Json(true.into()),
            kind if kind.is_path() => Given::Path(text.into()),
            _ => Given::Json(text.to_string_lossy().into()),
        };
        let mut values: Vec<_> = matches.get_raw(id).into_iter().flatten().map(value).collect();
        (id, if parameter.is_list { Given::List(values) } else { values.swap_remove(0) })
    })
}

fn parser() -> clap::Command {
    let version = env!("CARGO_PKG_VERSION");
    let mut root = group("residuum")
        .about("Take transformers apart on a CPU")
        .version(version)
        .long_version(format!("{version} ({})", residuum::BUILD));
    for command in commands() {
        root = match command.name.split_once(' ') {
            None => root.subcommand(subcommand(command.name, command)),
            Some((outer, inner)) => {
                if root.find_subcommand(outer).is_none() {
                    root = root.subcommand(group(outer));
                }
                root.mut_subcommand(outer, |outer| {
                    let outer = outer.subcommand(subcommand(inner, command));
                    match command.group_summary {
                        Some(summary) => outer.about(summary).after_help(example(command)),
                        None => outer,
                    }
                })
            }
        };
    }
    let shell = Arg::new("shell")
        .required(true)
        .help("The shell")
        .value_parser(value_parser!(clap_complete::Shell));
    let completions =
        clap::Command::new(COMPLETIONS).about("Print a shell's completions").arg(shell);
    with_grouped_commands(
        root.subcommand(completions.after_help("Example: source <(residuum completions bash)")),
    )
}

/// A word that only leads to commands.
fn group(name: &'static str) -> clap::Command {
    let shared = shared_parameters().iter().map(|parameter| flag(parameter).help_heading(SHARED));
    clap::Command::new(name).subcommand_required(true).arg_required_else_help(true).args(shared)
}

fn example(command: &Command) -> String {
    format!("Example: residuum {} {}", command.name, command.example)
}

fn subcommand(name: &'static str, command: &Command) -> clap::Command {
    let long_about = format!("{}\n\n{}", command.summary, command.details);
    clap::Command::new(name)
        .about(&command.summary)
        .long_about(long_about.trim_end().to_owned())
        .after_help(example(command))
        .args(command.own.iter().map(flag))
        .args(command.shared.iter().map(|parameter| flag(parameter).help_heading(SHARED)))
}

fn long(name: &str) -> String {
    name.replace('_', "-")
}

fn flag(parameter: &Parameter) -> Arg {
    let default = match &parameter.default {
        Value::Array(items) => items.first(),
        default => Some(default),
    };
    let help = match default {
        Some(Value::String(text)) => format!("{} [default: {text}]", parameter.help),
        Some(Value::Number(number)) => format!("{} [default: {number}]", parameter.help),
        _ => parameter.help.clone(),
    };
    let flag = Arg::new(parameter.name)
        .help(help)
        .required(parameter.is_required || parameter.is_required_in_shell);
    let flag = match parameter.is_positional {
        true => flag,
        false => flag
            .long(long(parameter.name))
            .short(parameter.letter)
            .visible_aliases(parameter.aliases),
    };
    if parameter.kind == ValueKind::Switch {
        return flag.action(ArgAction::SetTrue);
    }

    let flag = flag
        .action(if parameter.is_list { ArgAction::Append } else { ArgAction::Set })
        .value_name(parameter.placeholder)
        .value_delimiter(parameter.has_commas.then_some(','));
    let flag = match parameter.bare_value {
        Some(value) => flag.num_args(0..=1).default_missing_value(value),
        None => {
            use ValueKind::*;
            let may_start_with_hyphen =
                matches!(parameter.kind, Text | Prompt | Token | Places | Factors);
            flag.allow_hyphen_values(may_start_with_hyphen)
                .allow_negative_numbers(matches!(parameter.kind, Integer | Number))
        }
    };
    let choice = |&(name, help): &(&'static str, &'static str)| {
        PossibleValue::new(name).help(Some(help.trim()).filter(|help| !help.is_empty()))
    };
    match parameter.choices {
        [] if parameter.kind.is_path() => {
            flag.value_parser(value_parser!(OsString)).value_hint(clap::ValueHint::AnyPath)
        }
        [] => flag,
        choices => flag.value_parser(choices.iter().map(choice).collect::<Vec<_>>()),
    }
}

/// Replaces clap's one list of commands, which has no way to group them by their questions.
fn with_grouped_commands(parser: clap::Command) -> clap::Command {
    let question_of = |name: &str| {
        let command =
            commands().iter().find(|command| command.name.split(' ').next() == Some(name));
        command.map_or(Question::Tools, |command| command.question)
    };
    let (header, literal) = (*parser.get_styles().get_header(), *parser.get_styles().get_literal());
    let mut listed: Vec<_> = parser
        .get_subcommands()
        .map(|command| (question_of(command.get_name()), command))
        .collect();
    listed.sort_by_key(|&(question, _)| question);

    // Writing to a string cannot fail.
    let mut list = String::new();
    for of_question in listed.chunk_by(|a, b| a.0 == b.0) {
        let _ = writeln!(list, "{header}{}{header:#}", of_question[0].0.heading());
        for (_, command) in of_question {
            let about = command.get_about().map(ToString::to_string).unwrap_or_default();
            let _ = writeln!(list, "  {literal}{:<13}{literal:#}{about}", command.get_name());
        }
        list.push('\n');
    }
    let options = format!(
        "{header}{SHARED}; each command's help lists those that it takes:{header:#}\n{{options}}"
    );
    parser.help_template(format!("{{about}}\n\n{{usage-heading}} {{usage}}\n\n{list}{options}"))
}
