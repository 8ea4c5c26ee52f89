//! `generate`: text, under interventions.

mod replies;
mod stream;

use anyhow::{Result, ensure};
use clap::ValueEnum;
use residuum::{Example, Model, Sampling, Target, Verb, analysis::changes::Dose, text::Need};

use self::{
    replies::Reply,
    stream::{Stream, lines},
};
use crate::{
    args::{ANY_PROMPTS, Answers, Changes, Prompts},
    context::{Context, only_prompts},
    output,
};

// Beside one prompt, `--task` gives the prompts that a mean is taken over.
#[derive(clap::Args)]
#[command(mut_group(ANY_PROMPTS, |group| group.multiple(true)))]
pub struct Args {
    #[command(flatten)]
    prompts: Prompts,
    /// The most tokens to generate
    #[arg(long, short = 'n', value_name = "N", default_value_t = 32)]
    max_tokens: usize,
    /// Sample at this temperature; 0 always takes the likeliest token
    #[arg(long, default_value_t = 0.0)]
    temperature: f32,
    /// Sample among this many of the likeliest tokens
    #[arg(long, value_name = "K", requires = "temperature")]
    top_k: Option<usize>,
    /// Sample among the likeliest tokens that make up this share of the probability
    #[arg(long, value_name = "P", default_value_t = 1.0, requires = "temperature")]
    top_p: f64,
    /// The seed for sampling
    #[arg(long, default_value_t = 0)]
    seed: u64,
    #[command(flatten)]
    changes: Changes,
    /// Where the new values of --heads, --layers and --neurons come from [default: zero, or corrupt if that prompt is given]
    #[arg(long, value_enum)]
    with: Option<With>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum With {
    /// Zeros
    Zero,
    /// The mean over the prompt's tokens, or over those of --task
    Mean,
    /// The values of the corrupt prompt, at the prompt's positions
    Corrupt,
}

impl Args {
    fn sampling(&self) -> Sampling {
        Sampling::random(self.temperature, self.seed)
            .top_k(self.top_k.unwrap_or(usize::MAX))
            .top_p(self.top_p)
    }
}

pub fn run(context: &Context, args: &Args) -> Result<()> {
    let doses = doses(context, args)?;
    let (task, averaged) = prompts(context, args, &doses[0].targets)?;
    let model = context.model()?;
    for example in &task {
        // This runs nothing, but refuses a length or a way of sampling before any mean is computed.
        drop(model.generate(&example.clean, args.max_tokens, &[], args.sampling())?);
    }
    // The last token is never run.
    for target in &doses[0].targets {
        target.check_reaches(&task, |_| args.max_tokens.saturating_sub(1))?;
    }
    let under = |dose: &Dose| model.under(dose.targets.clone())?.on_task(&averaged);
    let models = doses.iter().map(under).collect::<Result<Vec<_>, _>>()?;
    if let ([model], true) = (&models[..], args.prompts.one.is_given()) {
        return stream(context, args, &model.on_example(&task[0]), &task[0].clean);
    }

    // A token of a reply takes about an eighth of what a listed one does.
    let tokens: usize = task.iter().map(|example| example.clean.len() + args.max_tokens + 16).sum();
    let _replies = context.count_list(tokens * models.len() / 8)?;
    let mut found = Vec::new();
    let progress = output::progress("generating");
    for example in &task {
        for model in &models {
            let model = model.on_example(example);
            let tokens = model.generate(&example.clean, args.max_tokens, &[], args.sampling())?;
            found.push(Reply::new(context, &example.clean, tokens.collect::<Result<_, _>>()?));
            progress(found.len() as u64, (task.len() * models.len()) as u64);
        }
    }
    drop(progress);
    let factors: Vec<f32> = doses.iter().filter_map(|dose| dose.factor).collect();
    replies::report(context, &task, &factors, &found)
}

fn doses(context: &Context, args: &Args) -> Result<Vec<Dose>> {
    let instructions = context.take_changes(&args.prompts.one)?;
    ensure!(
        args.with.is_none() || args.changes.names_parts(),
        "say what --with is for, with --heads, --layers or --neurons"
    );
    let by_default = if args.prompts.corrupt.is_some() { With::Corrupt } else { With::Zero };
    args.changes.doses(context.model()?, instructions, |target| {
        match args.with.unwrap_or(by_default) {
            With::Zero => target.zero(),
            With::Mean => target.mean(),
            With::Corrupt => target,
        }
    })
}

/// The prompts that are continued, and those that any mean is taken over.
fn prompts(
    context: &Context,
    args: &Args,
    targets: &[Target],
) -> Result<(Vec<Example>, Vec<Example>)> {
    let has = |verb: Verb| targets.iter().any(|target| *target.verb() == verb);
    let Prompts { one, task, corrupt } = &args.prompts;
    ensure!(
        !one.is_given() || corrupt.is_some() == has(Verb::Source),
        "--corrupt TEXT goes together with --with corrupt on some --heads, --layers or --neurons, \
         or with the verb `corrupt`"
    );
    let options =
        only_prompts().corrupt(if has(Verb::Source) { Need::Required } else { Need::Unused });
    let continued = context.answered_prompts(&args.prompts, &Answers::default(), options)?;
    let Some(path) = task.as_ref().filter(|_| one.is_given()) else {
        return Ok((continued.clone(), continued));
    };
    ensure!(has(Verb::Mean), "beside one prompt, --task needs --with mean or the verb `mean`");
    let file = context.task_file(path, &context.keys())?;
    Ok((continued, context.tokenize(&file, only_prompts())?))
}

/// Continues one prompt, and prints each token as it comes.
fn stream(context: &Context, args: &Args, model: &Model, prompt: &[u32]) -> Result<()> {
    // A chat's template is the same each time, so only the reply is shown.
    let shown = |generated: &[u32]| match context.global.tokenizing.chat {
        true => Reply::new(context, prompt, generated.into()).without_stop(context, model),
        false => replies::text(context, &[prompt, generated].concat()),
    };
    let is_printed = !context.global.json;
    let has_file = context.global.html.is_some() || context.global.csv.is_some();
    let mut generated = Vec::new();
    let mut stream = Stream::default();
    for token in model.generate(prompt, args.max_tokens, &[], args.sampling())? {
        generated.push(token?);
        if is_printed {
            // A character may be only half there.
            stream.show(shown(&generated).trim_end_matches(char::REPLACEMENT_CHARACTER));
        }
        // Once standard output has closed, only a file is a reason to go on.
        if stream.failure.is_some() && !has_file {
            break;
        }
    }
    let whole = shown(&generated);
    if is_printed {
        stream.show(&whole);
    }
    let reply = Reply::new(context, prompt, generated);
    output::report(context, &reply, |view| {
        view.streamed(lines(&whole));
        view.add_figures(reply.figures()?);
        Ok(())
    })?;
    stream.failure.map_or(Ok(()), |error| Err(error.into()))
}
