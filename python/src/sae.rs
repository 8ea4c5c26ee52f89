//! Sparse autoencoders.

use std::{path::PathBuf, sync::Arc};

use numpy::PyArray1;
use pyo3::prelude::*;
use residuum::{
    At, Figure, Result, Site, Source,
    analysis::{
        largest_effects,
        sae::{self, Change, Sae, Training},
    },
    limits,
    report::{Figures, View},
};
use serde_json::json;

use crate::{
    corpus::Text,
    job,
    model::{self, Handle},
    options::Options,
    report::{self, Report},
    tables::Flat,
    task::Setup,
};

#[pyclass(frozen, from_py_object, module = "residuum._native")]
#[derive(Clone)]
pub struct HeldSae(Arc<Sae>);

#[pymethods]
impl HeldSae {
    #[staticmethod]
    fn load(py: Python<'_>, handle: &Handle, options: Options) -> PyResult<Self> {
        let name: PathBuf = options.get("name")?;
        let site = options.parsed_if_any("site")?;
        let centre = options.get("centre")?;
        let factor = options.get("norm_scaling_factor")?;
        handle.work(py, move |job| {
            let mut sae = match factor {
                Some(factor) => Sae::load_scaled(name, factor)?,
                None => Sae::load(name)?,
            };
            if let Some(tokenizer) = job.any_tokenizer() {
                sae = sae.for_tokenizer(tokenizer);
            }
            if let Some(centre) = centre {
                sae = sae.centred(centre);
            }
            if let Some(site) = site {
                sae = sae.at(site);
            }
            Ok(Self(Arc::new(sae.for_model(&job.model)?)))
        })
    }

    #[staticmethod]
    fn train(py: Python<'_>, handle: &Handle, options: Options) -> PyResult<Self> {
        let site: Site = options.parsed("site")?;
        let text = Text::of(&options)?;
        let start = crate::model::Start::of(&options)?;
        let usual = Training::default();
        let mut settings = Training::default()
            .active(options.or("active", usual.active)?)
            .steps(options.or("steps", usual.steps)?)
            .batch(options.or("batch", usual.batch)?)
            .rate(options.or("rate", usual.rate)?)
            .seed(options.get("seed")?);
        settings.features = options.get("features")?;
        handle.work(py, move |job| {
            let progress = job.link.progress("training");
            let sae = sae::train(&job.model, &*text.open(job)?, site, &settings, None, &progress)?;
            let sae = sae.trained_on(&job.origin.name);
            Ok(Self(Arc::new(if job.bos(start)?.is_some() { sae.prepend_bos(true) } else { sae })))
        })
    }

    fn save(&self, py: Python<'_>, folder: PathBuf) -> PyResult<()> {
        let sae = self.0.clone();
        job::run(py, move |_| sae.save(folder))
    }

    /// Its site, its width, its features, whether it centres its input, and whether it wants a first token.
    fn describe(&self) -> (Option<String>, usize, usize, bool, Option<bool>) {
        let sae = &self.0;
        let site = sae.site().map(|site| site.to_string());
        (site, sae.width(), sae.features(), sae.is_centred(), sae.prepends_bos())
    }

    fn directions<'py>(&self, py: Python<'py>) -> PyResult<Flat<'py>> {
        let sae = self.0.clone();
        let values = job::run(py, move |_| {
            let rows = (0..sae.features()).map(|feature| sae.direction(feature));
            Ok(rows.collect::<Result<Vec<_>>>()?.concat())
        })?;
        Ok(PyArray1::from_vec(py, values))
    }

    /// Every feature's value in each row, zeros included.
    fn encode<'py>(&self, py: Python<'py>, options: Options) -> PyResult<Flat<'py>> {
        let rows = options.rows("rows")?;
        let sae = self.0.clone();
        let count = rows.positions().saturating_mul(sae.features());
        model::check_bytes(count.saturating_mul(size_of::<f32>()), limits::default_memory())?;
        let values = job::run(py, move |_| {
            let mut values = vec![0.0; count];
            for (row, active) in values.chunks_mut(sae.features()).zip(sae.encode(&rows)?) {
                active.into_iter().for_each(|(feature, value)| row[feature] = value);
            }
            Ok(values)
        })?;
        Ok(PyArray1::from_vec(py, values))
    }

    fn reconstruct<'py>(&self, py: Python<'py>, options: Options) -> PyResult<Flat<'py>> {
        let rows = options.rows("rows")?;
        let sae = self.0.clone();
        let values = job::run(py, move |_| Ok(sae.reconstruct(&rows)?.1.into_vec()))?;
        Ok(PyArray1::from_vec(py, values))
    }

    fn evaluate(&self, py: Python<'_>, handle: &Handle, options: Options) -> PyResult<Report> {
        let text = Text::of(&options)?;
        let sae = self.0.clone();
        handle.work(py, move |job| {
            let found = sae.evaluate(&job.model, &*text.open(job)?, None)?;
            let figures = [
                ("l0", found.l0),
                ("variance_explained", found.sae.variance_explained),
                ("loss", found.sae.loss),
                ("clean_loss", found.clean_loss),
                ("zero_loss", found.zero_loss),
                ("loss_recovered", found.sae.loss_recovered),
            ];
            let mut fields = json!({"positions": found.positions, "dead": found.dead});
            let mut table = Figures::new();
            for (name, figure) in figures {
                fields[name] = json!(figure);
                table = table.value(name, [figure])?;
            }
            let mut view = View::default();
            view.text(format!("{} positions, and {} dead features", found.positions, found.dead));
            let rows = figures.map(|(name, figure)| [name.into(), format!("{figure:.4}")]);
            view.table("", ["", "autoencoder"], rows);
            view.add_figures(table);
            Ok(Report::new(job, "sae eval", fields, view))
        })
    }

    fn feature(&self, py: Python<'_>, handle: &Handle, options: Options) -> PyResult<Report> {
        let text = Text::of(&options)?;
        let feature: usize = options.get("feature")?;
        let top: usize = options.get("top")?;
        let sae = self.0.clone();
        handle.work(py, move |job| {
            let promoted = sae.promotes(&job.model, feature, top)?;
            let triggers = sae.triggers(&job.model, &*text.open(job)?, &[feature], top)?.remove(0);
            let of = Figures::new().axis("feature", [feature]);
            let mut view = View::default();
            let title = format!("What feature {feature} promotes");
            view.extremes(title, &of, &promoted, job.any_tokenizer())?;
            view.triggers(&format!("feature {feature}"), &of, &triggers, job.any_tokenizer())?;
            let contexts = triggers.contexts.iter().map(|context| {
                json!({"tokens": context.tokens, "values": context.values, "peak": context.peak})
            });
            let fields = json!({
                "top": promoted.top,
                "bottom": promoted.bottom,
                "contexts": contexts.collect::<Vec<_>>(),
            });
            Ok(Report::new(job, "sae feature", fields, view))
        })
    }

    fn sweep(&self, py: Python<'_>, handle: &Handle, options: Options) -> PyResult<Report> {
        let mut setup = Setup::of(&options)?;
        let given: Option<Vec<usize>> = options.get("features")?;
        let top: usize = options.get("top")?;
        let steps: usize = options.get("steps")?;
        let at: At = options.parsed("at")?;
        let keeps_error: bool = options.get("keep_error")?;
        let change = options.get::<Option<f32>>("scale")?.map_or(Change::Source, Change::Scale);
        if matches!(change, Change::Scale(_)) {
            // Nothing is patched, so the task needs no corrupt prompts.
            setup.source = Source::Zero;
        }
        let sae = self.0.clone();
        handle.work(py, move |job| {
            let splice = sae.splice(&job.model)?;
            let ((features, sweep), outcome) = setup.run(job, |experiment| {
                let features = match given {
                    Some(features) => features,
                    None => largest_effects(&splice.estimate(experiment, &at, steps)?, top),
                };
                let splice = splice.keep_error(keeps_error);
                let sweep = splice.sweep(experiment, &features, change, &at)?;
                Ok((features, sweep))
            })?;
            report::check_finite(job, &sweep.baseline, &sweep.each)?;

            let metric: Vec<f64> = sweep.each.iter().map(|figure| figure.mean).collect();
            let effect = |figure: &Figure| figure.mean - sweep.spliced.mean;
            let effects: Vec<f64> = sweep.each.iter().map(effect).collect();
            let figures = (Figures::new().axis("feature", features.iter().copied()))
                .value("metric", metric.iter().copied())?
                .value("effect", effects.iter().copied())?;
            let mut view = View::default();
            view.bars(format!("Change in {}", setup.metric_name()), &figures, "effect")?;
            view.add_figures(figures);
            let each: Vec<_> = sweep.each.iter().map(|figure| &figure.per_prompt).collect();
            let fields = json!({
                "features": features,
                "metric": metric,
                "effect": effects,
                "per_prompt": setup.per_prompt.then_some(each),
                "baseline": sweep.baseline.mean,
                "spliced": sweep.spliced.mean,
                "together": sweep.together.mean,
            });
            Ok(Report::of_experiment(job, "sae sweep", (&setup, &outcome), fields, view))
        })
    }
}
