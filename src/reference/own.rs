//! Checks this crate's engine as any other implementation is checked.

use super::{Dump, Precision, Report, Table, evidence::largest, pass::footprint, verify::check};
use crate::{Logits, Model, Result, Run, Site, SiteKind, Trace, limits};

/// Checks this crate's engine, and that the terms of the residual sum add up.
///
/// Every site is checked if they fit in [`limits::VERIFY_BYTES`] and the model's memory. Otherwise
/// those of [`Model::sites`] are, then those without the patterns, and at least the stream after
/// each layer and the last logits.
///
/// # Errors
/// If the prompt does not fit the model or its memory, or the model's values are not finite.
pub fn verify(model: &Model, tokens: &[u32]) -> Result<Report> {
    verify_own(Dump::new(model, tokens)?)
}

/// Like [`verify`], at the layers and positions that an empty dump asks for.
pub(crate) fn verify_own(mut dump: Dump) -> Result<Report> {
    let (model, tokens) = (dump.model.clone(), dump.tokens.clone());
    let (dims, len) = (model.dims(), tokens.len());
    let sites_where = |is_wanted: fn(SiteKind) -> bool| {
        Vec::from_iter(model.all_sites().into_iter().filter(|site| is_wanted(site.kind)))
    };
    // The trace that gives the terms takes no more than the sites do.
    let (fixed, per_row) = footprint(&model, len);
    let room = (model.free_memory().saturating_sub(fixed + per_row) / 3).min(limits::VERIFY_BYTES);
    let fits = |sites: &Vec<Site>| {
        let widths = sites.iter().map(|site| site.width(dims, len));
        widths.fold(dims.vocab, usize::saturating_add).saturating_mul(len * size_of::<f32>())
            <= room
    };
    let choices: [fn(SiteKind) -> bool; 3] =
        [|_| true, SiteKind::is_main, |kind| kind.is_main() && !kind.has_keys()];
    let chosen = choices.into_iter().map(sites_where).find(fits);
    let mut sum = chosen.is_some().then(|| model.trace(&tokens)).transpose()?.map(ResidualSum::new);

    let logits = if chosen.is_some() { Logits::All } else { Logits::Last };
    let sites = chosen.unwrap_or_else(|| sites_where(|kind| kind == SiteKind::ResidPost));
    let (logits, tables) =
        model.run(Run::new(&tokens).read_all(sites.clone()).logits(logits))?.into_tables();
    let bytes = tables.iter().chain([&logits]).map(|table| size_of_val(table.as_slice())).sum();
    let _held = model.count_memory(bytes);
    sites
        .into_iter()
        .zip(tables)
        .try_for_each(|(site, table)| dump.insert(site, table.into_vec()))?;
    dump.insert_logits(logits.into_vec())?;

    let compare = &mut |layers, stream: &Table| {
        sum.as_mut().map_or(Ok(()), |sum| sum.compare(layers, stream))
    };
    let report = check(&dump, Precision::F32, compare)?;
    Ok(Report { residual_error: sum.map(|sum| sum.error).or(report.residual_error), ..report })
}

/// The sum of the stream's terms so far, and its largest distance from the plain model's stream.
struct ResidualSum {
    trace: Trace,
    sum: Vec<f64>,
    error: f64,
}

impl ResidualSum {
    fn new(trace: Trace) -> Self {
        let sum = vec![0.0; trace.tokens().len() * trace.model().dims().d_model];
        Self { trace, sum, error: 0.0 }
    }

    /// Adds the terms of the last of some layers, or the embedding if there are none.
    fn compare(&mut self, layers: usize, plain: &Table) -> Result<()> {
        let terms = self.trace.model().terms().into_iter();
        for term in terms.filter(|term| term.layer() == layers.checked_sub(1)) {
            let added = self.trace.term(term)?;
            self.sum.iter_mut().zip(added.as_slice()).for_each(|(sum, &x)| *sum += f64::from(x));
        }
        // Terms are given as they are in the final stream, so nothing is left of any before a scale of 0.
        let carried = self.trace.model().carried(layers..);
        let pairs = plain.iter().flatten().zip(&self.sum).filter(|_| carried != 0.0);
        let errors = pairs.map(|(plain, sum)| plain - sum / carried);
        self.error = largest(errors.chain([self.error]));
        Ok(())
    }
}
