//! Merging the nodes' records, and printing them. Associations and events are printed as they come,
//! and never held.

mod bgp;
mod from_node;
mod list;
mod rebalance;
mod reports;
mod rows;
mod status;
#[cfg(test)]
pub(crate) mod tests;

use std::collections::HashSet;
use std::io::{self, BufWriter, Write};
use std::net::SocketAddr;

use anyhow::{Context, Result, bail, ensure};
use serde::Serialize;

use self::from_node::FromNode;
pub use self::list::{BalancerList, Listed};
use self::rows::Row;
use self::status::ClusterStatus;
use crate::answers::{
    Condition, Explanation, Finding, Forgotten, Imported, Level, NodeRoutes, NodeStatus, Rebalanced,
};
use crate::wire::Record;
use crate::{Verb, archive, text};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    #[default]
    Text,
    /// One object, or for a stream, one on each line
    Json,
    /// One document, or for a stream, one for each row
    Yaml,
}

impl Format {
    pub(crate) fn render<T: Serialize>(self, report: &T, text: fn(&T) -> String) -> Result<String> {
        Ok(match self {
            Self::Text => text(report),
            Self::Json => serde_json::to_string_pretty(report)? + "\n",
            Self::Yaml => serde_saphyr::to_string(report)?,
        })
    }
}

pub struct Printer<W: Write> {
    verb: Verb,
    format: Format,
    out: BufWriter<W>,
    /// How wide the nodes' names are, or 0 on a single host, where they are left out.
    node_width: usize,
    rows: u64,
    conditions: Vec<Condition>,
    statuses: Vec<FromNode<NodeStatus>>,
    explanations: Vec<FromNode<Explanation>>,
    forgotten: Vec<FromNode<Forgotten>>,
    rebalanced: Option<FromNode<Rebalanced>>,
    findings: Vec<FromNode<Finding>>,
    routes: Vec<FromNode<NodeRoutes>>,
    /// Whether some node takes part in the export or the import.
    has_all: bool,
    /// Several nodes send each association, and the first is written.
    exported: HashSet<SocketAddr>,
    imported: Vec<FromNode<Imported>>,
}

impl<W: Write> Printer<W> {
    /// `nodes` is empty on a single host.
    pub fn new<'a>(verb: Verb, format: Format, nodes: impl IntoIterator<Item = &'a str>, out: W) -> Self {
        Self {
            verb,
            format,
            out: BufWriter::new(out),
            node_width: nodes.into_iter().map(|node| node.len().max("NODE".len())).max().unwrap_or(0),
            rows: 0,
            conditions: Vec::new(),
            statuses: Vec::new(),
            explanations: Vec::new(),
            forgotten: Vec::new(),
            rebalanced: None,
            findings: Vec::new(),
            routes: Vec::new(),
            has_all: false,
            exported: HashSet::new(),
            imported: Vec::new(),
        }
    }

    pub fn set_conditions(&mut self, conditions: Vec<Condition>) {
        self.conditions = conditions;
    }

    pub fn add(&mut self, node: &str, record: Record) -> Result<()> {
        let node = node.to_owned();
        match record {
            Record::Association(answer) => self.row(&FromNode { node, answer })?,
            Record::Event(answer) => self.row(&FromNode { node, answer })?,
            Record::Status(answer) => self.statuses.push(FromNode { node, answer: *answer }),
            Record::Explanation(answer) => self.explanations.push(FromNode { node, answer }),
            Record::Forgotten(answer) => self.forgotten.push(FromNode { node, answer }),
            Record::Rebalancing(answer) if answer.planned > 0 && self.format == Format::Text => {
                eprintln!("{node} moves {}. Ctrl-C stops it.", rebalance::plan(&answer));
            }
            Record::Rebalancing(_) => {}
            Record::Rebalanced(answer) => self.rebalanced = Some(FromNode { node, answer }),
            Record::Finding(answer) => self.findings.push(FromNode { node, answer }),
            Record::Routes(answer) => self.routes.push(FromNode { node, answer }),
            Record::HasAll => {
                if !std::mem::replace(&mut self.has_all, true) && matches!(self.verb, Verb::Export(_)) {
                    archive::write_start(&mut self.out)?;
                }
            }
            Record::Entry(entry) => {
                if self.exported.insert(entry.client) {
                    archive::write_entry(&mut self.out, &entry)?;
                }
            }
            Record::Imported(answer) => self.imported.push(FromNode { node, answer }),
            Record::Tracing => eprintln!("tracing on {node}"),
            Record::Error(_) | Record::End => bail!("{node} went on after the end of its answer"),
        }
        Ok(())
    }

    /// Whether as many rows are printed as were asked for.
    pub fn has_enough(&self) -> bool {
        matches!(&self.verb, Verb::Trace(trace) if trace.count.is_some_and(|count| self.rows >= count))
    }

    /// Writes out the buffered rows. Call it before waiting for more records.
    pub fn flush(&mut self) -> Result<()> {
        Ok(self.out.flush()?)
    }

    /// Fails, after printing, if `doctor` found a fault, or if an import knew none of its backends.
    pub fn finish(mut self) -> Result<()> {
        let faults = self.findings.iter().filter(|finding| finding.answer.level == Level::Fault).count();
        match self.verb {
            Verb::Status(_) => {
                let conditions = std::mem::take(&mut self.conditions);
                let merged = ClusterStatus::new(conditions, by_node(&mut self.statuses));
                self.report(&merged, status::text)?;
            }
            Verb::Explain(_) => {
                let nodes = by_node(&mut self.explanations);
                self.report(&reports::ExplainReport { nodes }, reports::explanations)?;
            }
            Verb::Forget(_) => {
                let nodes = by_node(&mut self.forgotten);
                let forgotten = nodes.iter().map(|node| node.answer.forgotten).sum();
                self.report(&reports::ForgetReport { forgotten, nodes }, reports::forget)?;
            }
            Verb::Rebalance(_) => {
                let answer = self.rebalanced.take().context(
                    "the node that moves clients gave no answer: it is the first by name of the homes that `status` shows",
                )?;
                self.report(&answer, rebalance::text)?;
            }
            Verb::Export(_) | Verb::Import(_) if !self.has_all => {
                bail!("no node that answered has the associations: `status` shows the home and its standbys")
            }
            Verb::Export(_) => archive::write_end(&mut self.out)?,
            Verb::Import(_) => {
                let report = reports::ImportReport { nodes: by_node(&mut self.imported) };
                self.report(&report, reports::import)?;
                self.flush()?;
                ensure!(
                    !report.knew_no_backend(),
                    "nothing was imported: the balancer has none of the file's backends, or not yet"
                );
            }
            Verb::Doctor => {
                let findings = by_node(&mut self.findings);
                self.report(&reports::DoctorReport { findings }, reports::findings)?;
            }
            Verb::Bgp => {
                let nodes = by_node(&mut self.routes);
                self.report(&bgp::BgpReport { nodes }, bgp::text)?;
            }
            Verb::Associations(_) if self.rows == 0 => eprintln!("No associations found."),
            Verb::Associations(_) | Verb::Trace(_) => {}
        }
        self.flush()?;
        ensure!(faults == 0, "doctor found {}", text::counted(faults as u64, "fault"));
        Ok(())
    }

    fn row<T: Row + Serialize>(&mut self, row: &FromNode<T>) -> Result<()> {
        match self.format {
            Format::Text => {
                if self.rows == 0 {
                    self.line("NODE", &T::heading())?;
                }
                self.line(&row.node, &row.answer.line())?;
            }
            Format::Json => writeln!(self.out, "{}", serde_json::to_string(row)?)?,
            Format::Yaml => write!(self.out, "---\n{}", serde_saphyr::to_string(row)?)?,
        }
        self.rows += 1;
        Ok(())
    }

    fn line(&mut self, node: &str, rest: &str) -> io::Result<()> {
        match self.node_width {
            0 => writeln!(self.out, "{rest}"),
            width => writeln!(self.out, "{node:width$}  {rest}"),
        }
    }

    fn report<T: Serialize>(&mut self, report: &T, text: fn(&T) -> String) -> Result<()> {
        Ok(self.out.write_all(self.format.render(report, text)?.as_bytes())?)
    }
}

/// Takes the answers, sorted by node. Each node's answers keep their order.
fn by_node<T>(answer: &mut Vec<FromNode<T>>) -> Vec<FromNode<T>> {
    answer.sort_by(|a, b| a.node.cmp(&b.node));
    std::mem::take(answer)
}
