//! `generate`: text, under changes.

mod replies;

use self::replies::Reply;
use super::{prelude::*, shared::Changing};
use crate::{
    Example, Generation, Model, Sampling,
    analysis::changes::{Dose, Instruction},
    text::Need,
};

choices! {
    /// What takes the place of the parts that the short forms name.
    pub enum Replacement {
        /// Zeros
        Zero = "zero",
        /// The mean over the prompt's tokens, or over those of --task
        Mean = "mean",
        /// The values of the corrupt prompt, at the prompt's positions
        Corrupt = "corrupt",
    }
}

method! {
    /// Continue a prompt, under any changes.
    ///
    /// It gives the prompt's `tokens`, those `generated`, and their `text`. Over a task, several
    /// factors or several samples, each of the `replies` has these, with its `prompt`, its factor `by`
    /// and its `sample`.
    #[command(
        "generate", Behaviour, takes(FOR_PROMPTS), any_of(&["prompt", "prompt_file", "tokens", "task"]),
        example("--prompt 'Once upon a time' --heads 5.1,5.5 --with zero"),
    )]
    pub struct GenerateRequest {
        one: OnePrompt,
        /// A file of prompts, or a built-in task. Beside one prompt, it gives the prompts that a mean is taken over
        task: Option<Records>,
        /// For one prompt: a prompt to patch from
        #[flag(excludes(&["task"]))]
        corrupt: Option<String>,
        /// The most tokens to generate
        #[flag(short('n'))]
        max_tokens: usize = 32,
        /// Sample at this temperature; 0 always takes the likeliest token
        temperature: f32 = 0.0,
        /// Sample among this many of the likeliest tokens
        #[flag(value("K"), needs(&["temperature"]))]
        top_k: Option<usize>,
        /// Sample among the likeliest tokens that make up this share of the probability
        #[flag(value("P"), needs(&["temperature"]))]
        top_p: f64 = 1.0,
        /// The seed for sampling
        seed: u64 = 0,
        /// Draw this many replies to each prompt, with the seeds from --seed on
        #[flag(needs(&["temperature"]))]
        samples: usize = 1,
        changing: Changing,
        /// Where the new values of --heads, --layers and --neurons come from [default: zero, or corrupt if that prompt is given]
        #[flag(needs(&["heads", "layers", "neurons"]))]
        with: Option<Replacement>,
    }
}

impl GenerateRequest {
    fn generate(
        &self,
        model: &Model,
        prompt: &[u32],
        sample: usize,
    ) -> Result<Generation<'static>> {
        let sampling = Sampling::random(self.temperature, self.seed.wrapping_add(sample as u64));
        let sampling = sampling.top_k(self.top_k.unwrap_or(usize::MAX)).top_p(self.top_p);
        model.generate(prompt, self.max_tokens, &[], sampling)
    }

    /// The prompts that are continued, and those that any mean is taken over.
    fn prompts(
        &self,
        workspace: &Workspace,
        changes: &[Instruction],
    ) -> Result<(Prepared, Vec<Example>)> {
        let has =
            |verb: fn(&Instruction) -> bool| changes.iter().chain(workspace.changes()).any(verb);
        let is_patched = has(Instruction::needs_corrupt);
        let Self { one, task, corrupt, .. } = self.clone();
        ensure!(
            !one.is_given() || corrupt.is_some() == is_patched,
            "--corrupt TEXT goes together with --with corrupt on some --heads, --layers or --neurons, \
             or with the verb `corrupt`"
        );
        let needs = only_prompts().corrupt(if is_patched { Need::Required } else { Need::Unused });
        let read =
            workspace.examples(&Prompts { one, task, corrupt }, &Answers::default(), needs)?;
        // The changes may be for tokens that are still to come, so their reach is checked later.
        let continued = workspace.labelled(workspace.changed_for(&read.examples)?, read);
        let averaged = match self.task.as_ref().filter(|_| self.one.is_given()) {
            Some(task) => {
                ensure!(
                    has(Instruction::takes_mean),
                    "beside one prompt, --task needs --with mean or the verb `mean`"
                );
                workspace.examples_of(task, "task", only_prompts())?
            }
            None => continued.examples.clone(),
        };
        Ok((continued, averaged))
    }
}

fn run(workspace: &Workspace, request: &GenerateRequest) -> Result<Outcome> {
    ensure!(request.samples > 0, "--samples is 0; expected at least 1");
    crate::limits::check("the number of --samples", request.samples, crate::limits::PROMPTS)?;
    let workspace = &request.changing.reading(workspace);
    let usual = if request.corrupt.is_some() { Replacement::Corrupt } else { Replacement::Zero };
    let changes = request
        .changing
        .instructions(workspace.weights()?, &request.with.unwrap_or(usual).to_string())?;
    let (task, averaged) = request.prompts(workspace, &changes)?;
    let Prepared { examples, model, .. } = &task;
    let doses = Changing::doses(&changes, model, examples)?;
    for example in examples {
        // This runs nothing, but refuses a length or a way of sampling before any mean is computed.
        drop(request.generate(workspace.weights()?, &example.clean, 0)?);
    }
    // The last token is never run.
    for target in model.changes().iter().chain(&doses[0].targets) {
        target.check_generation(examples, request.max_tokens.saturating_sub(1))?;
    }
    let under = |dose: &Dose| model.under(dose.targets.clone())?.on_task(&averaged);
    let models = doses.iter().map(under).collect::<Result<Vec<_>>>()?;

    let mut outcome = task.outcome();
    if let ([model], true) = (&models[..], request.one.is_given() && request.samples == 1) {
        continue_one(
            &mut outcome,
            workspace,
            request,
            &model.on_example(&examples[0]),
            &examples[0].clean,
        )?;
        return Ok(outcome);
    }
    // A token of a reply takes about an eighth of what a listed one does.
    let tokens: usize =
        examples.iter().map(|example| example.clean.len() + request.max_tokens + 16).sum();
    let per_prompt = models.len().saturating_mul(request.samples);
    let _room = workspace.room_for_list(tokens.saturating_mul(per_prompt) / 8)?;
    let generations = (0..examples.len() * per_prompt).map(|index| {
        let example = &examples[index / per_prompt];
        let model = models[index % per_prompt / request.samples].on_example(example);
        request.generate(&model, &example.clean, index % request.samples)
    });
    let (progress, total) =
        (workspace.progress("generating"), generations.len() * request.max_tokens);
    let found =
        model.generate_all(generations, &[], None, |done| progress(done as u64, total as u64))?;
    let reply = |(index, generated): (usize, crate::Generated)| {
        Reply::new(
            workspace.tokenizer().ok(),
            &examples[index / per_prompt].clean,
            generated.tokens,
        )
    };
    let found: Vec<_> = found.into_iter().enumerate().map(reply).collect();
    let factors: Vec<f32> = doses.iter().filter_map(|dose| dose.factor).collect();
    replies::fill(&mut outcome, workspace, examples, (&factors, request.samples), &found)?;
    Ok(outcome)
}

/// Continues one prompt, and shows each token as it comes if the front end can.
fn continue_one(
    outcome: &mut Outcome,
    workspace: &Workspace,
    request: &GenerateRequest,
    model: &Model,
    prompt: &[u32],
) -> Result<()> {
    let (frontend, tokenizer) = (workspace.frontend(), workspace.tokenizer().ok());
    // A chat's template is the same each time, so only the reply is shown.
    let shown = |generated: &[u32]| match workspace.manner().chat {
        true => replies::without_stop(tokenizer, model, prompt, generated),
        false => replies::text(tokenizer, &[prompt, generated].concat()),
    };
    let mut generated = Vec::new();
    for token in request.generate(model, prompt, 0)? {
        generated.push(token?);
        // A character may be only half there.
        let stream =
            || frontend.stream(shown(&generated).trim_end_matches(char::REPLACEMENT_CHARACTER));
        if frontend.streams() && stream().is_break() {
            break;
        }
    }
    let whole = shown(&generated);
    if frontend.streams() {
        let _ = frontend.stream(&whole);
        outcome.view.streamed(whole);
    } else {
        outcome.view.text(whole);
    }
    let reply = Reply::new(tokenizer, prompt, generated);
    outcome.view.add_figures(reply.figures()?);
    outcome.set_all(reply);
    Ok(())
}
