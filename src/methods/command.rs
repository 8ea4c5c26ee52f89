//! A method as front ends see it: its name, its parameters, and a way to call it.

use std::sync::LazyLock;

use serde::Serialize;

use super::{Call, Forms};
use crate::{
    Result,
    error::ensure,
    report::Outcome,
    request::{Arguments, Constraint, Parameter, Request, ValueKind, flag},
    workspace::{Manner, Opening, Workspace},
};

/// A request that can be run. The macro `method!` implements it.
pub trait Method: Request + Clone + Send + Sync + 'static {
    /// Its name, and what it takes.
    fn command() -> &'static Command;

    /// Does the work, and trusts that the request has been checked. Call [`run`](Self::run).
    #[doc(hidden)]
    fn compute(&self, workspace: &Workspace) -> Result<Outcome>;

    /// Checks the request and its files, does the work, and writes the files that it names.
    ///
    /// # Errors
    /// If its parameters do not go together, a file cannot be read, or an input does not fit the model.
    fn run(&self, workspace: &Workspace) -> Result<Outcome> {
        // Each call has a list of warnings of its own.
        let mut feedback = workspace.feedback().clone();
        feedback.warnings = crate::Warnings::default();
        let call = Call::new(
            self.clone(),
            Opening::default(),
            workspace.manner().clone(),
            Forms::default(),
        );
        let _claims = call.claim()?;
        call.run(&workspace.reporting_to(&feedback))
    }
}

/// Declares a method: a request as `request!` does, which is run by the function
/// `run(&Workspace, &TheRequest) -> Result<Outcome>` beside it.
///
/// The first paragraph of its doc comment is the command's line in `--help`. `#[command(…)]` has its
/// name, its [`Question`], and then calls of [`Command`]'s methods. Nothing else has to list it.
macro_rules! method {
    (
        $(#[doc = $about:literal])+
        #[command($command:literal, $question:ident $(, $rule:ident $arguments:tt)* $(,)?)]
        pub struct $name:ident $fields:tt
    ) => {
        $crate::request::request! { $(#[doc = $about])+ pub struct $name $fields }

        impl $crate::methods::Method for $name {
            fn command() -> &'static $crate::methods::Command {
                use $crate::methods::{Command, Question};
                static COMMAND: std::sync::LazyLock<Command> = std::sync::LazyLock::new(|| {
                    Command::new::<$name>($command, Question::$question, concat!($($about, "\n"),+))
                        $(.$rule $arguments)*
                });
                &COMMAND
            }

            fn compute(&self, workspace: &$crate::workspace::Workspace) -> $crate::Result<$crate::report::Outcome> {
                run(workspace, self)
            }
        }

        inventory::submit!($crate::methods::command::Entry(<$name as $crate::methods::Method>::command));
    };
}
pub(super) use method;

/// A method's place in the list of all, which the linker gathers.
pub(super) struct Entry(pub fn() -> &'static Command);

inventory::collect!(Entry);

/// Every method, by its question and then by its name.
pub fn commands() -> &'static [&'static Command] {
    static ALL: LazyLock<Vec<&Command>> = LazyLock::new(|| {
        let mut all: Vec<_> = inventory::iter::<Entry>().map(|entry| entry.0()).collect();
        all.sort_by_key(|command| (command.question, command.name));
        all
    });
    &ALL
}

/// What a method helps to answer. The shell's help lists the commands under these.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub enum Question {
    /// What does the model do?
    Behaviour,
    /// What does it compute on the way?
    Computation,
    /// Which parts cause that?
    Causes,
    /// Which circuit does the job?
    Circuits,
    /// What does one part do?
    Parts,
    /// What does the stream represent?
    Representations,
    /// How do I change what it knows?
    Editing,
    /// Checks and tools.
    Tools,
}

impl Question {
    /// It, as a heading.
    pub fn heading(self) -> &'static str {
        match self {
            Self::Behaviour => "What does the model do?",
            Self::Computation => "What does it compute on the way?",
            Self::Causes => "Which parts cause that?",
            Self::Circuits => "Which circuit does the job?",
            Self::Parts => "What does one part do?",
            Self::Representations => "What does the stream represent?",
            Self::Editing => "How do I change what it knows?",
            Self::Tools => "Checks and tools",
        }
    }
}

/// Groups of the parameters that methods share, for [`Command::takes`]. Each is a list of names from
/// [`Opening`], [`Manner`] and [`Forms`].
pub mod takes {
    /// A model's name, for its tokenizer alone.
    pub const FILES: &[&str] = &["model", "adapter", "refresh"];
    /// The back end and its threads.
    pub const MACHINE: &[&str] = &["isa", "threads"];
    /// A model's weights, which are then opened before the method runs.
    pub const WEIGHTS: &[&str] =
        &["model", "adapter", "refresh", "edit", "memory", "isa", "threads"];
    /// Changes that hold in every run.
    pub const CHANGES: &[&str] = &["do"];
    /// The beginning-of-text token.
    pub const START: &[&str] = &["bos"];
    /// The chat template, and marks.
    pub const CHAT: &[&str] = &["chat", "system", "prefill", "chat_option", "mark"];
    /// Other names for the keys of a file, if the method reads records.
    pub const KEYS: &[&str] = &["key"];
    /// The faster arithmetic of experiments.
    pub const FAST: &[&str] = &["fast", "int8"];

    /// All that a method takes which runs the model on a corpus.
    pub const FOR_CORPUS: &[&[&str]] = &[WEIGHTS, CHANGES, START];
    /// All that a method takes which runs the model on prompts.
    pub const FOR_PROMPTS: &[&[&str]] = &[WEIGHTS, CHANGES, START, CHAT, KEYS];
    /// All that a method takes which measures changes over a task.
    pub const FOR_EXPERIMENT: &[&[&str]] = &[WEIGHTS, CHANGES, START, CHAT, KEYS, FAST];
}

/// What is known of a method before it is called. Its methods are what `#[command(…)]` may list.
#[derive(Debug, Serialize)]
pub struct Command {
    /// Its name. That of a subcommand has two words, such as `sae train`.
    pub name: &'static str,
    /// What it helps to answer.
    pub question: Question,
    /// What it does, in one line.
    pub summary: String,
    /// What else its reader should know, such as the fields of its result. It may be empty.
    pub details: String,
    /// The flags of a typical call.
    pub example: &'static str,
    /// If its name has two words, what the commands of that first word do. One of them says it.
    pub group_summary: Option<&'static str>,
    /// The parameters of its request.
    pub own: Vec<Parameter>,
    /// The shared parameters that it takes.
    pub shared: Vec<Parameter>,
    #[serde(skip)]
    constraints: Vec<Constraint>,
    #[serde(skip)]
    pub(super) weights_unless: Option<&'static str>,
    #[serde(skip)]
    read: fn(&mut Arguments) -> Result<Call>,
}

/// Every parameter that methods share.
pub fn shared_parameters() -> &'static [Parameter] {
    static ALL: LazyLock<Vec<Parameter>> = LazyLock::new(|| {
        [Opening::parameters(), Manner::parameters(), Forms::parameters()].concat()
    });
    &ALL
}

impl Command {
    /// `doc` is the request's doc comment.
    pub(super) fn new<M: Method>(name: &'static str, question: Question, doc: &str) -> Self {
        let lines: Vec<_> = doc.lines().map(str::trim).collect();
        let doc = lines.join("\n");
        let (summary, details) = doc.split_once("\n\n").unwrap_or((&doc, ""));
        let command = Self {
            name,
            question,
            summary: summary.replace('\n', " ").trim_end_matches('.').into(),
            details: details.into(),
            example: "",
            group_summary: None,
            own: M::parameters(),
            shared: Vec::new(),
            constraints: Vec::new(),
            weights_unless: None,
            // The request comes first, since its own parameter hides a shared one of the same name.
            read: |given| {
                Ok(Call::new(
                    M::take(given)?,
                    Request::take(given)?,
                    Request::take(given)?,
                    Request::take(given)?,
                ))
            },
        };
        command.takes(&[&["json", "html", "svg", "csv"]])
    }

    /// The method takes these [groups](takes) of shared parameters. Any other is refused.
    #[must_use]
    pub fn takes(mut self, groups: &[&[&str]]) -> Self {
        let has_records = self.own.iter().any(|own| own.kind == ValueKind::Records);
        let is_taken = |shared: &&Parameter| {
            let has = |list: &[Parameter]| list.iter().any(|any| any.name == shared.name);
            let is_of_use = !has(&self.own) && (has_records || shared.name != "key");
            has(&self.shared)
                || is_of_use && groups.iter().any(|group| group.contains(&shared.name))
        };
        self.shared = shared_parameters().iter().filter(is_taken).cloned().collect();
        self
    }

    /// Its result has no figures, so it takes no `csv` or `svg`.
    #[must_use]
    pub fn without_figures(mut self) -> Self {
        self.shared.retain(|parameter| !matches!(parameter.name, "csv" | "svg"));
        self
    }

    /// No weights are opened if this parameter is given.
    #[must_use]
    pub fn weights_unless(self, parameter: &'static str) -> Self {
        Self { weights_unless: Some(parameter), ..self }
    }

    /// Gives the flags of a typical call.
    #[must_use]
    pub fn example(self, example: &'static str) -> Self {
        Self { example, ..self }
    }

    /// Gives the [`group_summary`](Self::group_summary).
    #[must_use]
    pub fn heads_group(self, summary: &'static str) -> Self {
        Self { group_summary: Some(summary), ..self }
    }

    /// Exactly one of these parameters must be given.
    #[must_use]
    pub fn one_of(mut self, names: &[&'static str]) -> Self {
        self.constraints.push(Constraint::OneOf(names.into()));
        self
    }

    /// At least one of these must be given.
    #[must_use]
    pub fn any_of(mut self, names: &[&'static str]) -> Self {
        self.constraints.push(Constraint::AnyOf(names.into()));
        self
    }

    /// Each of some parameters goes only with at least one of some others.
    #[must_use]
    pub fn each_needs(mut self, each: &[&'static str], any: &[&'static str]) -> Self {
        self.constraints.extend(each.iter().map(|name| Constraint::Needs(name, any.into())));
        self
    }

    /// Its own parameters, and then the shared ones.
    pub fn parameters(&self) -> impl Iterator<Item = &Parameter> {
        self.own.iter().chain(&self.shared)
    }

    /// The parameter of some name, if it takes one.
    pub fn parameter(&self, name: &str) -> Option<&Parameter> {
        self.parameters().find(|parameter| parameter.name == name)
    }

    /// Which of its parameters go together.
    pub fn constraints(&self) -> impl Iterator<Item = Constraint> {
        let of_parameters = self.parameters().flat_map(|parameter| &parameter.constraints);
        let records = self.own.iter().filter(|parameter| parameter.kind == ValueKind::Records);
        let of_keys = self
            .parameter("key")
            .map(|_| Constraint::Needs("key", records.map(|own| own.name).collect()));
        let widened = |mut constraint| {
            if let Constraint::OneOf(names) = &mut constraint {
                for own in &self.own {
                    names.extend(
                        own.in_place_of.filter(|it| names.contains(it)).and(Some(own.name)),
                    );
                }
            }
            constraint
        };
        self.constraints.iter().chain(of_parameters).cloned().map(widened).chain(of_keys)
    }

    /// Parses and checks what a caller gives. Nothing is opened yet.
    ///
    /// # Errors
    /// If an argument is not taken, is missing, cannot be parsed or does not go with the others.
    pub fn call(&self, mut arguments: Arguments) -> Result<Call> {
        for name in arguments.keys() {
            ensure!(self.parameter(name).is_some(), "`{}` takes no {}", self.name, flag(name));
        }
        for Parameter { name, is_required, .. } in &self.own {
            ensure!(!is_required || arguments.contains_key(*name), "give {}", flag(name));
        }
        let call = (self.read)(&mut arguments)?;
        call.check(&call.settings(None))?;
        Ok(call)
    }
}
