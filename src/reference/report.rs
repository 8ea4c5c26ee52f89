//! What a verification found.

use std::fmt;

use super::{Precision, point::Point, resolution::COARSEST};
use crate::Site;

/// How one site, or a whole dump, compares with the plain model.
///
/// ```
/// use residuum::{SiteKind, reference::{Dump, Precision, Verdict, verify_against}};
///
/// # let model = residuum::Model::load("tests/reference/tiny/gpt2-relu")?;
/// let mut dump = Dump::new(&model, &[5, 17])?;
/// dump.insert(SiteKind::MlpOut.at(1), vec![0.0; 2 * model.dims().d_model])?;
/// let report = verify_against(&dump, Precision::F32)?;
/// assert!(report.checks.iter().any(|check| check.verdict == Verdict::Wrong));
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Verdict {
    /// It differs by no more than rounding.
    Sound,
    /// It does not follow from the sites before it.
    Wrong,
    /// It follows from the sites before it, but one of those is wrong.
    Downstream,
    /// No site is wrong, but the dump is too weak to show a fault. Only a whole dump is this.
    Inconclusive,
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

/// One site's row in a [`Report`]. Errors are the largest absolute differences.
///
/// ```
/// use residuum::{SiteKind, reference::{Dump, Precision, verify_against}};
///
/// # let model = residuum::Model::load("tests/reference/tiny/gpt2-relu")?;
/// let mut dump = Dump::new(&model, &[5, 17])?;
/// dump.insert(SiteKind::MlpOut.at(1), vec![0.0; 2 * model.dims().d_model])?;
/// let report = verify_against(&dump, Precision::F32)?;
/// let check = report.first_divergence().expect("zeros are wrong");
/// assert_eq!(check.name(), "blocks.1.hook_mlp_out");
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Check {
    pub(super) point: Point,
    /// The site. The logits, their input, and rotated queries and keys have only a name.
    pub site: Option<Site>,
    /// The largest magnitude of the plain model's values.
    pub scale: f64,
    /// The error against the plain model, run from the tokens.
    pub error: f64,
    /// The error against the plain model, run from the implementation's own earlier sites, at the
    /// position where it is largest beside its allowance. If no one value is too far off, but the
    /// typical position is or a common factor is, then it is the root mean square of that.
    pub own_error: f64,
    /// What rounding can explain of `own_error`.
    pub allowance: f64,
    /// That position.
    pub position: usize,
    /// The conclusion.
    pub verdict: Verdict,
}

impl Check {
    /// The site's name, or `logits`.
    pub fn name(&self) -> String {
        self.point.to_string()
    }
}

/// What is known of the first wrong step.
///
/// ```
/// use residuum::{SiteKind, reference::{Dump, Precision, verify_against}};
///
/// # let model = residuum::Model::load("tests/reference/tiny/gpt2-relu")?;
/// let (mut dump, site) = (Dump::new(&model, &[5, 17])?, SiteKind::MlpOut.at(1));
/// let trace = model.trace(&[5, 17])?;
/// dump.insert(site, Vec::from_iter(trace.activations(site)?.as_slice().iter().map(|x| 2.0 * x)))?;
/// let fault = verify_against(&dump, Precision::F32)?.fault.expect("it is twice too large");
/// assert_eq!(fault.causes, ["The values are 2.0000 times the right ones"]);
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Fault {
    /// The operations since the sites before it in the dump, with the names of their weights.
    pub operations: Vec<String>,
    /// The first position at which it shows.
    pub position: usize,
    /// The heads that are wrong there or soon after, if only some are.
    pub heads: Vec<usize>,
    /// Every layer in which the same site is wrong.
    pub layers: Vec<usize>,
    /// The usual mistakes under which the site would be sound, the best fit first.
    pub causes: Vec<String>,
}

/// The result of [`verify`](super::verify) or [`verify_against`](super::verify_against).
///
/// ```
/// use residuum::{SiteKind, reference::{Dump, Precision, verify_against}};
///
/// # let model = residuum::Model::load("tests/reference/tiny/gpt2-relu")?;
/// let mut dump = Dump::new(&model, &[5, 17])?;
/// dump.insert(SiteKind::MlpOut.at(1), vec![0.0; 2 * model.dims().d_model])?;
/// let report = verify_against(&dump, Precision::F32)?;
/// assert!(!report.ok());
/// println!("{report}");
/// # Ok::<(), residuum::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Report {
    /// One for each site that was given, in the order of the forward pass.
    pub checks: Vec<Check>,
    /// The largest error of the residual stream, if any of it was given. For this crate's engine,
    /// that of the sum of the [terms](crate::Term) at each layer.
    pub residual_error: Option<f64>,
    /// The precision that was allowed for.
    pub precision: Precision,
    /// An estimate of the smallest fault that would show in any step, as a part of the step's values
    /// at a typical position. It is infinite if some step is not checked at all.
    pub resolution: f64,
    /// What to add to the dump, if it is too weak for a pass to mean much.
    pub to_add: Option<String>,
    /// The first wrong step, if there is one.
    pub fault: Option<Fault>,
}

impl Report {
    /// The first site that is wrong. The fault lies after the checked site before it.
    pub fn first_divergence(&self) -> Option<&Check> {
        self.checks.iter().find(|check| check.verdict == Verdict::Wrong)
    }

    /// The verdict on the whole: sound, wrong or inconclusive.
    pub fn verdict(&self) -> Verdict {
        match (self.first_divergence(), &self.to_add) {
            (Some(_), _) => Verdict::Wrong,
            (None, Some(_)) => Verdict::Inconclusive,
            (None, None) => Verdict::Sound,
        }
    }

    /// Whether the verdict is sound.
    pub fn ok(&self) -> bool {
        self.verdict() == Verdict::Sound
    }

    /// The largest error of the logits, if they were given.
    pub fn logit_error(&self) -> Option<f64> {
        self.checks.last().filter(|check| check.point == Point::Logits).map(|check| check.error)
    }
}

/// The finding, in a few lines.
impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { precision, resolution, .. } = self;
        let Some((check, fault)) = self.first_divergence().zip(self.fault.as_ref()) else {
            let smallest = match 100.0 * resolution {
                percent @ 0.1.. => format!("{percent:.1}%"),
                _ => format!("{resolution:.0e}"),
            };
            return match &self.to_add {
                None => write!(
                    f,
                    "Every site is within rounding of the plain model.\nIn {precision}, a fault that changes a step by about {smallest} at most positions would have shown."
                ),
                Some(advice) if resolution.is_finite() && *resolution > COARSEST => write!(
                    f,
                    "Inconclusive: no site is wrong, but in {precision} a fault that changes a step by {smallest} could hide.\n{advice}."
                ),
                Some(advice) => {
                    write!(
                        f,
                        "Inconclusive: no site is wrong, but not every step is checked.\n{advice}."
                    )
                }
            };
        };
        let Check { point, own_error, position, allowance, .. } = check;
        writeln!(
            f,
            "First wrong site: {point}, off by {own_error:.1e} at position {position}, where rounding in {precision} explains {allowance:.1e}."
        )?;
        let list = |items: &[usize]| Vec::from_iter(items.iter().map(usize::to_string)).join(", ");
        write!(f, "It shows from position {}", fault.position)?;
        match fault.heads[..] {
            [] => {}
            [head] => write!(f, ", in head {head}")?,
            _ => write!(f, ", in heads {}", list(&fault.heads))?,
        }
        match fault.layers[..] {
            [first, _, .., last] if last - first + 1 == fault.layers.len() => {
                writeln!(f, ". The same site is wrong in every layer from {first} to {last}.")?;
            }
            [_, _, ..] => {
                writeln!(f, ". The same site is wrong in layers {}.", list(&fault.layers))?
            }
            _ => writeln!(f, ".")?,
        }
        match fault.operations[..] {
            [] => write!(f, "It should be a copy of the site before it.")?,
            _ => write!(f, "The step is {}.", fault.operations.join(", then "))?,
        }
        if fault.causes.is_empty() {
            write!(f, "\nNo cause was found among the usual mistakes.")?;
        }
        fault.causes.iter().try_for_each(|cause| write!(f, "\nLikely cause: {cause}."))
    }
}
