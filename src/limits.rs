//! The most that the crate accepts. Input past a limit is refused before memory is set aside for it.
//! A later release may raise any of them.

use crate::{Error, Result};

/// Bytes in a `config.json` or a shard index.
pub const CONFIG_BYTES: usize = 16 << 20;
/// Bytes in the header of a safetensors file.
pub const HEADER_BYTES: usize = 16 << 20;
/// Files that a checkpoint is cut into.
pub const SHARDS: usize = 1024;
/// Layers in a model.
pub const LAYERS: usize = 1024;
/// Heads in a layer.
pub const HEADS: usize = 1024;
/// The width of the residual stream, and of a head.
pub const WIDTH: usize = 1 << 16;
/// Neurons in an MLP.
pub const NEURONS: usize = 1 << 20;
/// Tokens in a vocabulary.
pub const VOCAB: usize = 1 << 22;
/// Positions in a model's context.
pub const CONTEXT: usize = 1 << 24;
/// Bytes in one prompt's trace, or in the activations and logits that one run reports.
pub const ACTIVATION_BYTES: usize = 64usize.saturating_mul(1 << 30);
/// Bytes of activations that a verification of this crate's engine holds. Past that, it checks fewer
/// of the sites.
pub const VERIFY_BYTES: usize = 1 << 30;
/// Values in the means that replace a sweep's sites. GPT-2 small's patterns fit at its whole context.
pub const MEANS: usize = 160_000_000;
/// Cells in a sweep.
pub const CELLS: usize = 1 << 21;
/// Cells times prompts, when each prompt's figures are kept.
pub const PER_PROMPT_FIGURES: usize = 1 << 25;
/// Bytes in a `tokenizer.json`.
pub const TOKENIZER_BYTES: usize = 128 << 20;
/// The settings, tensors and items of lists in a GGUF's header. A vocabulary has three for each token.
pub const GGUF_VALUES: usize = 1 << 23;
/// Bytes in a file of a task, labels, facts, pairs or vectors.
pub const TASK_BYTES: usize = 64 << 20;
/// Prompts in a task.
pub const PROMPTS: usize = 200_000;
/// Tokens of a corpus that an experiment takes as its task.
pub const EXPERIMENT_TOKENS: usize = 1 << 22;
/// Records in one JSON list of labels, facts or pairs.
pub const RECORDS: usize = 4_000_000;
/// Rows of a title or notes above a table's header, not counting empty ones.
pub const ROWS_ABOVE_HEADER: usize = 200;
/// Bytes in one prompt or answer, as text or as a written list of ids.
pub const PROMPT_BYTES: usize = 1 << 20;
/// Answers and foils in a whole task file.
pub const TASK_ANSWERS: usize = 4_000_000;
/// Keys, columns, marks, answers or foils of one example in a task file.
pub const EXAMPLE_ENTRIES: usize = 65_536;
/// Bytes in a file of a circuit, a probe or a share of a sweep.
pub const GRAPH_BYTES: usize = 256 << 20;
/// Steps of integrated gradients or of an optimiser, and random draws.
pub const STEPS: usize = 1000;
/// Pairs of a subject and an attribute, and facts in one edit.
pub const PAIRS: usize = 10_000;
/// Different bigrams in a corpus.
pub const BIGRAMS: usize = 50_000_000;
/// Values in one matrix that is learned, or that statistics are summed in.
pub const LEARNED: usize = 1 << 28;
/// Neurons in an MLP that facts are edited into. Their statistics take 8 GiB at this width.
pub const EDITED_NEURONS: usize = 1 << 16;
/// Values of one layer's activations that a probe is trained on.
pub const PROBE_VALUES: usize = 1 << 29;
/// Different labels that a probe tells apart.
pub const CLASSES: usize = 4096;
/// Features, and logits, that are nodes of one attribution graph.
pub const NODES: usize = 1 << 16;
/// Neurons or features in one scan, times the contexts that each keeps.
pub const CONTEXTS: usize = 1 << 22;

/// Refuses a quantity that is past its limit. `what` names it in the message.
///
/// # Errors
/// [`Error::Limit`], if `found` is more than `limit`.
pub fn check(what: impl std::fmt::Display, found: usize, limit: usize) -> Result<()> {
    if found <= limit {
        return Ok(());
    }
    Err(Error::Limit { what: what.to_string(), found: found as u64, limit: limit as u64 })
}

/// A budget for [`Model::with_memory`](crate::Model::with_memory): three quarters of the machine's
/// memory, or of the least that this process's cgroup and those above it allow.
#[cfg(feature = "analysis")]
pub fn default_memory() -> usize {
    use sysinfo::{MemoryRefreshKind, RefreshKind, System};

    let system = System::new_with_specifics(
        RefreshKind::nothing().with_memory(MemoryRefreshKind::nothing().with_ram()),
    );
    // A system that does not say how much memory it has reports none.
    if system.total_memory() == 0 {
        return usize::MAX;
    }
    let groups = std::fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let allowed =
        cgroup_limits(&groups, "/sys/fs/cgroup".as_ref()).fold(system.total_memory(), u64::min);
    (allowed / 4 * 3).try_into().unwrap_or(usize::MAX)
}

/// The memory limit of each group that `/proc/self/cgroup` names, and of each above it. A scheduler
/// such as Slurm limits a job's own group, and leaves the root unlimited.
#[cfg(feature = "analysis")]
fn cgroup_limits<'a>(
    groups: &'a str,
    mount: &'a std::path::Path,
) -> impl Iterator<Item = u64> + 'a {
    let hierarchies = groups.lines().filter_map(|line| {
        let (controllers, group) = line.split_once(':')?.1.split_once(':')?;
        match controllers {
            "" => Some((mount.into(), group, "memory.max")),
            _ if controllers.split(',').any(|name| name == "memory") => {
                Some((mount.join("memory"), group, "memory.limit_in_bytes"))
            }
            _ => None,
        }
    });
    hierarchies.flat_map(|(root, group, file): (std::path::PathBuf, _, _)| {
        let groups = std::path::Path::new(group.trim_start_matches('/')).ancestors();
        // A group without a limit says `max`.
        groups.filter_map(move |group| {
            std::fs::read_to_string(root.join(group).join(file)).ok()?.trim().parse().ok()
        })
    })
}

#[cfg(all(test, feature = "analysis"))]
#[test]
fn the_limit_of_a_jobs_own_cgroup_counts_and_so_do_those_above_it() {
    let mount = tempfile::tempdir().unwrap();
    let limits = [
        ("slurm/job/step/memory.max", "max"),
        ("slurm/job/memory.max", "4000\n"),
        ("slurm/other/memory.max", "10"),
        ("memory/slurm/job/memory.limit_in_bytes", "3000\n"),
    ];
    for (file, limit) in limits {
        let path = mount.path().join(file);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, limit).unwrap();
    }
    let least = |groups| cgroup_limits(groups, mount.path()).min();
    assert_eq!(least("0::/slurm/job/step\n"), Some(4000));
    assert_eq!(least("5:cpu:/slurm/other\n4:memory:/slurm/job/step\n"), Some(3000));
    assert_eq!(least("0::/\n"), None);
}
