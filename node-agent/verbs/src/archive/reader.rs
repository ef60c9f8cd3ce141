//! Reading and checking the file.

use std::io::{BufRead, BufReader, Read};
use std::net::SocketAddr;

use anyhow::{Context, Result, anyhow, bail, ensure};
use encoding_rs_io::DecodeReaderBytesBuilder;

use super::lines::{End, Entry, FORMAT, Start, VERSION};
use crate::HeldId;
use crate::text::plain;

const LONGEST_LINE: u64 = 1024;

/// The entries of a file, or of several that were joined. An error names its line, and is the last item.
///
/// It takes UTF-16 and CRLF too, which is what PowerShell's `>` writes.
pub fn read(input: impl Read) -> impl Iterator<Item = Result<Entry>> {
    let text = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(input);
    entries(BufReader::new(text), false)
}

/// The entries of an [`Upload`](super::Upload). It reads nothing past the last line, so the input may stay
/// open.
pub fn read_upload(input: impl BufRead) -> impl Iterator<Item = Result<Entry>> {
    entries(input, true)
}

fn entries(input: impl BufRead, only_one: bool) -> impl Iterator<Item = Result<Entry>> {
    let mut reader = Some(Reader { input, only_one, line: 0, is_inside: false, is_whole: false });
    std::iter::from_fn(move || {
        let next = reader.as_mut()?.next_entry().transpose();
        reader.take_if(|_| !matches!(next, Some(Ok(_))));
        next
    })
}

struct Reader<R> {
    input: R,
    only_one: bool,
    line: u64,
    /// Whether a first line has been read, but not yet its last line.
    is_inside: bool,
    is_whole: bool,
}

impl<R: BufRead> Reader<R> {
    fn next_entry(&mut self) -> Result<Option<Entry>> {
        let mut bytes = Vec::new();
        while self.input.by_ref().take(LONGEST_LINE + 1).read_until(b'\n', &mut bytes)? > 0 {
            self.line += 1;
            if let Some(entry) = self.take_line(&bytes).with_context(|| format!("line {}", self.line))? {
                return Ok(Some(entry));
            }
            if self.only_one && self.is_whole {
                break;
            }
            bytes.clear();
        }
        ensure!(!self.is_inside, "line {}: the file is cut short: export it again, or add {LAST}", self.line);
        ensure!(self.is_whole, "the file is empty: `export` writes one that can be imported");
        Ok(None)
    }

    fn take_line(&mut self, bytes: &[u8]) -> Result<Option<Entry>> {
        ensure!(bytes.len() as u64 <= LONGEST_LINE, "it is over {LONGEST_LINE} bytes long, so no export's");
        let line = str::from_utf8(bytes).context("it is not text: unpack the file, or save it as UTF-8")?;
        let line = line.trim_start_matches('\u{feff}').trim();
        if line.is_empty() {
            return Ok(None);
        }
        if !self.is_inside {
            check_start(line)?;
            self.is_inside = true;
            return Ok(None);
        }
        match serde_json::from_str(line) {
            Ok(entry) => checked(entry).map(Some),
            Err(_) if matches!(serde_json::from_str(line), Ok(End { end: true })) => {
                (self.is_inside, self.is_whole) = (false, true);
                Ok(None)
            }
            Err(_) if check_start(line).is_ok() => {
                bail!("a file starts here, and the one before lacks {LAST}")
            }
            Err(error) if error.is_eof() => bail!("it is cut short: each association takes one whole line"),
            Err(error) => {
                Err(anyhow!(plain(&error.to_string().replace(" at line 1 column ", ", at column "))))
            }
        }
    }
}

const LAST: &str = r#"the last line, {"end":true}"#;

fn check_start(line: &str) -> Result<()> {
    let Some(Start { version, .. }) =
        serde_json::from_str(line).ok().filter(|it: &Start| it.format == FORMAT)
    else {
        bail!(
            r#"this is not what `export` writes, which starts with {{"format":"{FORMAT}","version":{VERSION}}}"#
        )
    };
    ensure!(version == VERSION, "it has version {version}, and this release reads {VERSION}: upgrade ulb");
    Ok(())
}

fn checked(entry: Entry) -> Result<Entry> {
    let canonical = |end: SocketAddr| SocketAddr::new(end.ip().to_canonical(), end.port());
    let (client, vip) = (canonical(entry.client), entry.vip.map(canonical));
    ensure!(
        vip.is_none_or(|vip| vip.is_ipv4() == client.is_ipv4()),
        "the client and the VIP differ in family"
    );
    let snat = entry.snat.map(canonical);
    ensure!(
        snat.is_none_or(|snat| snat.is_ipv4() == client.is_ipv4()),
        "the client and its SNAT address differ in family"
    );
    ensure!(!entry.backend.is_empty(), "the backend is empty");
    HeldId::check(&entry.learned_ids)?;
    Ok(Entry { client, vip, snat, ..entry })
}
