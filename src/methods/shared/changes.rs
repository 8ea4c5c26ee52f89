//! The change that `intervene` measures and `generate` makes: `--do`, and its short forms.

use crate::{
    Example, Indices, Model, SiteKind,
    analysis::changes::{Dose, Instruction, SiteName, Vectors, doses},
    methods::prelude::*,
};

const PARTS: &[&str] = &["heads", "layers", "neurons"];
const VECTORS: &[&str] = &["add", "probe"];

request! {
    /// Some changes in the words of `--do`, and one more as flags, which are another spelling of those words.
    pub struct Changing {
        /// A change, as in "zero head 9.9,9.6 at=-1"; repeatable. `by=` may list several factors
        ///   verbs: zero, mean, corrupt, scale by=X, add file=F [by=X], project-out file=F, knockout keys=POSITIONS
        ///   subspace=F confines a verb to the span of a file's rows, and vectors=F in place of file=F has a row for each prompt
        ///   sites: head, q, k, v, pattern, attn, mlp, resid, neuron, feature, or a hook's name
        r#do: Vec<Instruction>,
        /// Heads to change, each as layer.head; either may be a range
        heads: Members,
        /// Layers in which the whole site is changed
        #[flag(value("3,5..8"))]
        layers: Vec<Indices>,
        /// MLP neurons to change, each as layer.neuron
        #[flag(value("3.120"))]
        neurons: Members,
        /// Which site of those heads and layers: head, q, k, v, pattern, attn, mlp, resid or a hook's name [default: that of --add's vector, or head]
        #[flag(needs(&["heads", "layers"]))]
        site: Option<SiteName>,
        /// The positions: all, last, or a list of positions, ranges and marks; negative ones count from the end
        #[flag(needs(&["heads", "layers", "neurons", "probe"]))]
        at: At = At::All,
        /// Steer: add this vector, a plain array or what `direction` wrote, in place of replacing the values
        #[flag(needs(PARTS), excludes(&["with"]))]
        add: Option<InputFile>,
        /// Steer along a saved probe's direction for --label, at the probe's own site
        #[flag(needs(&["label"]), excludes(PARTS), excludes(&["add", "with"]))]
        probe: Option<InputFile>,
        /// One of the probe's labels
        #[flag(needs(&["probe"]))]
        label: Option<String>,
        /// Multiply the added vector by this, or by each of a list in turn
        #[flag(needs(VECTORS))]
        scale: Factors = Factors(vec![1.0]),
        /// Remove the part along the vector, in place of adding it
        #[flag(needs(VECTORS), excludes(&["scale"]))]
        project_out: bool,
    }
}

impl Changing {
    /// Whether the short forms name any part of the model.
    pub(in crate::methods) fn names_parts(&self) -> bool {
        !(self.heads.is_empty() && self.layers.is_empty() && self.neurons.is_empty())
            || self.probe.is_some()
    }

    /// The workspace in which prompts start as the changes need.
    pub(in crate::methods) fn reading(&self, workspace: &Workspace) -> Workspace {
        let names_nodes = self.r#do.iter().any(Instruction::names_nodes);
        if names_nodes { workspace.starting(Start::AsGraph) } else { workspace.clone() }
    }

    /// Those of `--do`, and then what the short forms spell. `verb` is theirs unless they name a vector.
    pub(in crate::methods) fn instructions(
        &self,
        model: &Model,
        verb: &str,
    ) -> Result<Vec<Instruction>> {
        let file = self.add.as_ref().or(self.probe.as_ref());
        let vectors =
            file.map(|path| Vectors::read(path, self.label.as_deref(), model)).transpose()?;
        let site = vectors.as_ref().and_then(Vectors::site);
        ensure!(
            self.heads.is_empty()
                || self.site.is_some()
                || !site.is_some_and(SiteKind::is_of_stream),
            "the vector of --add fits the stream, and --heads names heads. To add it to the stream, \
             give --layers; to each head's output, `--site attn.hook_result`; and if it is a whole \
             layer's z, `--site head`"
        );
        let spell = |parts: String| {
            let at = &self.at;
            let Some(vectors) = &vectors else { return format!("{verb} {parts} at={at}").parse() };
            let words = match self.project_out {
                true => format!("project-out {parts} at={at}"),
                false => format!("add {parts} at={at} by={}", self.scale),
            };
            Instruction::with_vectors(&words, vectors)
        };
        let spelled = self.parts(vectors.as_ref()).into_iter().map(spell);
        self.r#do.iter().cloned().map(Ok).chain(spelled).collect()
    }

    /// The words `SITE PARTS` for each flag that names some.
    fn parts(&self, vectors: Option<&Vectors>) -> Vec<String> {
        if let Some(site) = vectors.and_then(Vectors::site_of_probe) {
            return vec![site.to_string()];
        }
        let of_file = vectors.and_then(Vectors::site);
        let site = self.site.or(of_file.map(SiteName::from)).unwrap_or_default();
        let layers = Indices::from_iter(self.layers.clone());
        let parts = [
            (!self.heads.is_empty()).then(|| format!("{site} {}", self.heads.0)),
            (!self.layers.is_empty()).then(|| format!("{site} {layers}")),
            (!self.neurons.is_empty()).then(|| format!("neuron {}", self.neurons.0)),
        ];
        parts.into_iter().flatten().collect()
    }

    /// What some instructions come to on a task, once for each factor that they list.
    pub(in crate::methods) fn doses(
        instructions: &[Instruction],
        model: &Model,
        task: &[Example],
    ) -> Result<Vec<Dose>> {
        doses(&instructions.iter().map(|any| any.clone().on_task(task)).collect::<Vec<_>>(), model)
    }
}
