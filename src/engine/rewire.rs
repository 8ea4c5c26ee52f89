//! Edge patching: the steps that give a receiver a stream of its own.
//!
//! A sender's *gap* is its output on the donor's prompt minus its output in this run. A receiver
//! gets this run's stream plus the gaps of its patched edges or, if those are the majority, the
//! donor's stream minus the gaps of its kept ones. So with no edge patched, or all, no gap is used
//! and the result has the bits of a plain run.

use rayon::prelude::*;

use super::{Graph, Trace, pass::Pass, plan::Plan, sheet::Sheet};
use crate::{
    Model, Site, SiteKind,
    SiteKind::*,
    kernels::{Kernels, Matrix},
    model::Block,
};

/// A set of patched edges, as the pass wants it.
#[derive(Debug)]
pub(crate) struct Wiring {
    /// By receiver; nothing for one whose edges are all kept.
    inputs: Vec<Option<Input>>,
    /// By sender: whether any input takes its gap.
    used: Vec<bool>,
}

#[derive(Debug)]
struct Input {
    from_donor: bool,
    senders: Vec<usize>,
}

impl Wiring {
    pub fn new(graph: &Graph, kept: &[bool]) -> Self {
        let mut used = vec![false; graph.senders()];
        let input = |receiver| {
            let kept = &kept[graph.edges_into(receiver)];
            let from_donor = 2 * kept.iter().filter(|&&kept| kept).count() < kept.len();
            let senders: Vec<_> = (0..kept.len()).filter(|&s| kept[s] == from_donor).collect();
            senders.iter().for_each(|&sender| used[sender] = true);
            (from_donor || !senders.is_empty()).then_some(Input { from_donor, senders })
        };
        Self { inputs: (0..=graph.logits()).map(input).collect(), used }
    }

    /// The sites that a donor's trace must hold.
    pub fn donor_sites(model: &Model) -> Vec<Site> {
        let wanted =
            |site: &Site| matches!(site.kind, ResidPre | Q | K | V | Z | ResidMid | MlpOut | Final);
        model.sites().into_iter().filter(wanted).collect()
    }

    /// How many rows of the stream's width a position keeps as gaps.
    pub fn gaps(&self) -> usize {
        self.used.iter().filter(|&&used| used).count()
    }
}

/// The gaps of a batch in which some run patches edges.
pub(super) struct Rewire {
    graph: Graph,
    /// By sender: the slots that have a row, and the rows.
    gaps: Vec<(Vec<usize>, Matrix)>,
    own: Sheet,
}

fn patch<'a>(plan: &Plan<'a>, slot: usize) -> Option<(&'a Wiring, &'a Trace)> {
    plan.runs[plan.slots[slot].run].edges
}

fn input<'a>(plan: &Plan<'a>, receiver: usize, slot: usize) -> Option<&'a Input> {
    patch(plan, slot)?.0.inputs[receiver].as_ref()
}

fn donated<'a>(plan: &Plan<'a>, site: Site, slot: usize) -> &'a [f32] {
    let table = patch(plan, slot).and_then(|(_, donor)| donor.stored(site));
    table.expect("a donor holds its sites").row(plan.slots[slot].position)
}

impl Rewire {
    pub fn new(model: &Model, plan: &Plan) -> Option<Self> {
        let any = plan.runs.iter().any(|run| run.edges.is_some());
        any.then(|| Self { graph: Graph::new(model), gaps: Vec::new(), own: Sheet::default() })
    }

    /// The slots at which a sender's gap is needed, and that gap in some columns of its sheet.
    fn gap(
        plan: &Plan,
        sender: usize,
        sheet: &Sheet,
        first: usize,
        width: usize,
    ) -> (Vec<usize>, Matrix) {
        let wanted = |&slot: &usize| {
            patch(plan, slot).is_some_and(|(wiring, _)| wiring.used[sender])
                && plan.computes(sheet.site, slot)
        };
        let slots: Vec<_> = (0..plan.slots.len()).filter(wanted).collect();
        let rows = Matrix::from_fn(slots.len(), width, |row, out| {
            let (theirs, ours) =
                (donated(plan, sheet.site, slots[row]), sheet.get(plan, slots[row]));
            let pairs = theirs[first..].iter().zip(&ours[first..]);
            out.iter_mut().zip(pairs).for_each(|(out, (theirs, ours))| *out = theirs - ours);
        });
        (slots, rows)
    }

    /// Notes the next sender: the embedding, or an MLP.
    pub fn note(&mut self, plan: &Plan, term: &Sheet) {
        self.gaps.push(Self::gap(plan, self.gaps.len(), term, 0, plan.dims.d_model));
    }

    /// Notes the next senders: a layer's heads.
    pub fn note_heads(&mut self, pass: &Pass, block: &Block, z: &Sheet) {
        let (first, dims) = (self.gaps.len(), pass.plan.dims);
        self.gaps.par_extend((0..dims.heads).into_par_iter().map(|head| {
            let (slots, gap) =
                Self::gap(pass.plan, first + head, z, head * dims.d_head, dims.d_head);
            (slots, pass.kernels.times(&gap, block.attn_out.rows(dims.columns(head))))
        }));
    }

    /// Writes a receiver's stream at a slot.
    fn assemble(
        gaps: &[(Vec<usize>, Matrix)],
        (plan, kernels): (&Plan, &Kernels),
        (receiver, slot): (usize, usize),
        stream: &Sheet,
        out: &mut [f32],
    ) {
        let input = input(plan, receiver, slot);
        let from_donor = input.is_some_and(|input| input.from_donor);
        out.copy_from_slice(if from_donor {
            donated(plan, stream.site, slot)
        } else {
            stream.get(plan, slot)
        });
        for &sender in input.iter().flat_map(|input| &input.senders) {
            let (slots, rows) = &gaps[sender];
            let row =
                slots.binary_search(&slot).expect("what a needed row is summed from is needed");
            kernels.add_scaled(out, if from_donor { -1.0 } else { 1.0 }, rows.row(row));
        }
    }

    /// Redoes the queries, keys and values of the heads that have a patched edge.
    pub fn heads(
        &self,
        pass: &Pass,
        layer: usize,
        block: &Block,
        stream: &Sheet,
        qkv: &mut [Sheet; 3],
    ) {
        let (plan, kernels, dims) = (pass.plan, pass.kernels, pass.plan.dims);
        for ((which, sheet), linear) in qkv.iter_mut().enumerate().zip(&block.qkv) {
            let (site, ports) = (sheet.site, self.graph.ports(layer, which));
            let rewired =
                |receiver, slot| input(plan, receiver, slot).filter(|_| plan.computes(site, slot));
            let project = |receiver: usize| {
                let summed =
                    |&slot: &usize| rewired(receiver, slot).is_some_and(|i| !i.senders.is_empty());
                let slots: Vec<_> = (0..plan.slots.len()).filter(summed).collect();
                let own = Matrix::from_fn(slots.len(), dims.d_model, |row, out| {
                    Self::assemble(
                        &self.gaps,
                        (plan, kernels),
                        (receiver, slots[row]),
                        stream,
                        out,
                    );
                });
                let normed = kernels.normalized(own.rows(), |row| own.row(row), &block.attn_norm);
                let head = linear.outputs(dims.columns(receiver - ports.start));
                (slots, head.apply(kernels, &normed))
            };
            let projected: Vec<_> = ports.clone().into_par_iter().map(project).collect();
            for (head, (slots, rows)) in projected.iter().enumerate() {
                for slot in (0..plan.slots.len())
                    .filter(|&slot| rewired(ports.start + head, slot).is_some())
                {
                    // With every edge patched, the donor has the result already.
                    let new = match slots.binary_search(&slot) {
                        Ok(row) => rows.row(row),
                        Err(_) => &donated(plan, site, slot)[dims.columns(head)],
                    };
                    sheet.own(plan, slot)[dims.columns(head)].copy_from_slice(new);
                }
            }
        }
    }

    /// The stream as a layer's MLP receives it or, after the last layer, as the logits do.
    pub fn stream(&mut self, pass: &Pass, layer: usize, stream: &Sheet) -> &Sheet {
        let plan = pass.plan;
        let (receiver, needs) = match layer < plan.dims.layers {
            true => (self.graph.mlp(layer), SiteKind::MlpPre.at(layer)),
            false => (self.graph.logits(), stream.site),
        };
        self.own.select(plan, stream.site, plan.dims.d_model, |slot| {
            plan.computes(needs, slot)
                && (stream.dirty[slot] || input(plan, receiver, slot).is_some())
        });
        let (slots, gaps) = (&self.own.slots, &self.gaps);
        self.own.values.for_each_row(|row, out| {
            Self::assemble(gaps, (plan, pass.kernels), (receiver, slots[row]), stream, out);
        });
        &self.own
    }
}
