//! One call of a method, from its checks to its finished outcome.

use std::path::PathBuf;

use serde_json::{Map, Value};

use super::{Command, Method, places::Places};
use crate::{
    FastReport, Result, Widened,
    analysis::sae::model_of,
    error::ensure,
    files::Claim,
    report::{Field, Outcome, View},
    request::{InputFile, OutputFile, Request, Setting, ValueKind, by_name, request},
    workspace::{Feedback, Manner, Opening, Workspace},
};

request! {
    /// What only the shell takes, since a program has the outcome itself and its own threads.
    pub struct Forms {
        /// Print one JSON object and nothing else
        json: bool,
        /// Write the result as a self-contained page too
        html: Option<OutputFile>,
        /// Write the page's maps, charts and circuits as one SVG too
        svg: Option<OutputFile>,
        /// Write the figures as CSV too, one to a row
        csv: Option<OutputFile>,
        /// Threads to use [default: all cores]
        #[flag(within(1..=1024))]
        threads: Option<usize>,
    }
}

type Compute = Box<dyn Fn(&Workspace) -> Result<Outcome> + Send + Sync>;

/// A request with the shared parameters that came with it. [`Command::call`] makes one.
///
/// A front end [claims](Self::claim) its outputs, [opens](Self::open) a workspace unless it has one,
/// and [runs](Self::run) it there.
pub struct Call {
    /// The method.
    pub command: &'static Command,
    /// The forms in which the shell is to give the result.
    pub forms: Forms,
    opening: Opening,
    manner: Manner,
    own: Vec<Setting>,
    compute: Compute,
}

impl Call {
    pub(super) fn new<M: Method>(
        request: M,
        opening: Opening,
        manner: Manner,
        forms: Forms,
    ) -> Self {
        let own = request.settings();
        let compute = Box::new(move |workspace: &Workspace| request.compute(workspace));
        Self { command: M::command(), forms, opening, manner, own, compute }
    }

    /// What each of the method's parameters holds. The shared ones are a workspace's, once there is one.
    pub(super) fn settings(&self, workspace: Option<&Workspace>) -> Vec<Setting> {
        let shared = workspace.map_or_else(
            || [self.opening.settings(), self.manner.settings()].concat(),
            Workspace::settings,
        );
        let is_taken = |setting: &Setting| {
            self.command.shared.iter().any(|shared| shared.name == setting.name)
        };
        let shared = shared.into_iter().chain(self.forms.settings()).filter(is_taken);
        self.own.iter().cloned().chain(shared).collect()
    }

    fn is_given(&self, settings: &[Setting], name: &str) -> bool {
        let value =
            settings.iter().find(|setting| setting.name == name).map(|setting| &setting.value);
        value != self.command.parameter(name).map(|parameter| &parameter.default)
    }

    /// Refuses numbers that are out of range, and parameters that do not go together.
    pub(super) fn check(&self, settings: &[Setting]) -> Result<()> {
        for Setting { name, value, .. } in settings {
            self.command
                .parameter(name)
                .map_or(Ok(()), |parameter| parameter.check_range(value))?;
        }
        self.command
            .constraints()
            .try_for_each(|constraint| constraint.check(|name| self.is_given(settings, name)))
    }

    /// Whether it may write a file, so that a front end that is stopped has something to remove.
    pub fn may_write(&self) -> bool {
        let has_cache = self.command.own.iter().any(|parameter| parameter.kind == ValueKind::Cache);
        has_cache || Places::new(self.command, &self.settings(None)).has_outputs()
    }

    /// Checks that each input can be read and each output written, so that no work is lost to a
    /// mistake that could have been seen at once. The claims keep other runs off the outputs, and must
    /// outlive the work.
    ///
    /// # Errors
    /// If one cannot, or an output is an input, another output or another run's.
    pub fn claim(&self) -> Result<Vec<Claim>> {
        Places::new(self.command, &self.settings(None)).claim()
    }

    /// Opens the workspace that its shared parameters describe.
    ///
    /// # Errors
    /// As for [`Workspace::open`].
    pub fn open(&self, feedback: &Feedback) -> Result<Workspace> {
        let is_spared =
            self.command.weights_unless.is_some_and(|name| self.is_given(&self.own, name));
        if is_spared || self.command.parameter("memory").is_none() {
            return Workspace::without_weights(&self.opening, feedback);
        }
        let mut opening = self.opening.clone();
        if opening.model.is_none()
            && let Some(dictionary) = self.dictionary()
            && let Some(model) = model_of(dictionary)?
        {
            let note = format!("running on {}, the model that it was trained on", model.display());
            feedback.frontend.notice("note", &note);
            opening.model = Some(InputFile(model));
        }
        Workspace::open(&opening, feedback)
    }

    /// The autoencoder or transcoders that the call runs on a model.
    fn dictionary(&self) -> Option<PathBuf> {
        let is_dictionary = |name| {
            self.command.parameter(name).is_some_and(|own| own.kind == ValueKind::Dictionary)
        };
        let named = |setting: Setting| {
            setting.paths.into_iter().find(|_| is_dictionary(setting.name)).or(setting.transcoders)
        };
        self.settings(None).into_iter().find_map(named)
    }

    /// Does the work, writes the files that the request names, and says in the outcome what was run.
    ///
    /// # Errors
    /// If the method fails, or cannot honour the workspace's changes. A file that cannot be written is
    /// only one of the outcome's [`failures`](Outcome::failures).
    pub fn run(&self, workspace: &Workspace) -> Result<Outcome> {
        let name = self.command.name;
        ensure!(
            workspace.changes().is_empty() || self.command.parameter("do").is_some(),
            "`{name}` cannot honour the changes that the model is under"
        );
        let workspace = workspace.in_manner(&self.manner)?;
        let settings = self.settings(Some(&workspace));
        self.check(&settings)?;

        let mut outcome = (self.compute)(&workspace)?;
        let path_of =
            |name: &str| self.own.iter().find(|setting| setting.name == name)?.paths.first();
        outcome.save_asked(|name| path_of(name).map(AsRef::as_ref));

        let mut settings = stated(name, &workspace, settings);
        settings.extend(outcome.take_resolved());
        describe(&mut outcome, name, &workspace, settings);
        Ok(outcome)
    }
}

/// The `settings` of a method's result, for one that stores them before it has an outcome.
pub(super) fn settings_of<M: Method>(workspace: &Workspace, request: &M) -> Map<String, Value> {
    let call = Call::new(request.clone(), Opening::default(), Manner::default(), Forms::default());
    stated(call.command.name, workspace, call.settings(Some(workspace)))
}

/// Every parameter that can change the result, with the command, the version, the model and the back end.
fn stated(command: &str, workspace: &Workspace, settings: Vec<Setting>) -> Map<String, Value> {
    let mut settings = by_name(settings);
    settings.retain(|name, _| !matches!(&**name, "json" | "html" | "svg" | "csv"));
    settings.insert("command".into(), command.into());
    settings.insert("version".into(), env!("CARGO_PKG_VERSION").into());
    settings.insert("model".into(), workspace.name().to_string_lossy().into());
    settings.insert("isa".into(), workspace.isa().to_string().into());
    settings
}

/// Says in the JSON and on the page what was run, on what, and with which warnings.
fn describe(
    outcome: &mut Outcome,
    command: &str,
    workspace: &Workspace,
    settings: Map<String, Value>,
) {
    let mut view = View::default();
    let line = workspace.frontend().command_line();
    line.iter().for_each(|line| view.about("command", line));
    const INPUTS: [&str; 9] =
        ["model", "adapter", "other", "prompt", "prompt_file", "tokens", "task", "facts", "corpus"];
    for name in INPUTS {
        match settings.get(name) {
            Some(Value::String(text)) => view.about(&name.replace('_', " "), text),
            Some(Value::Array(items)) if !items.is_empty() => {
                view.about(name, items.iter().map(Value::to_string).collect::<Vec<_>>().join(" "));
            }
            _ => {}
        }
    }
    // A command line shows the other settings, the edits and the changes itself.
    let is_shown = |(name, value): &(&String, &Value)| {
        !INPUTS.contains(&name.as_str())
            && (value.is_number() || value.is_string() || **value == true)
    };
    let others = settings.iter().filter(is_shown).map(|(name, value)| format!("{name}={value}"));
    if line.is_none() {
        view.about("settings", others.collect::<Vec<_>>().join(", "));
    }
    let listed =
        ["edit", "do"].into_iter().filter_map(|name| settings.get(name)?.as_array()).flatten();
    let under: Vec<_> = listed.filter_map(Value::as_str).collect();
    if line.is_none() && !under.is_empty() {
        view.about("under", under.join("; "));
    }
    view.append(std::mem::take(&mut outcome.view));

    let mut heading = ["model", "isa"]
        .map(|name| (name, Field::json(&settings[name])))
        .into_iter()
        .collect::<Vec<_>>();
    heading.push(("settings", Field::json(&settings)));
    if let Some(fast) = workspace.fast().map(|fast| fast.report()) {
        describe_fast(&fast, workspace, &mut view);
        heading.push(("fast", Field::json(fast.to_json())));
    }
    let warnings = workspace.feedback().warnings.to_vec();
    view.warnings(&warnings);
    heading.push(("warnings", Field::json(warnings)));
    outcome.view = view;
    outcome.head(format!("residuum {command}"), heading);
}

/// Says beside the figures that they are not exact, or to the front end why they are.
fn describe_fast(fast: &FastReport, workspace: &Workspace, view: &mut View) {
    // A few exact cells beside many approximate ones are not worth a word.
    let matters = |&reason: &Widened| reason != Widened::TooLittleWork || fast.approximated == 0;
    if let Some(reason) = fast.widened.filter(matters) {
        let which = if fast.approximated == 0 { "every figure" } else { "some figures" };
        let note = format!("--fast measured {which} exactly, because {reason}");
        workspace.frontend().notice("note", &note);
    }
    view.fast(fast);
}
