mod bgp;
mod fields;
mod limits;
mod unknown_keys;

use std::fs;
use std::io::Write;
use std::os::unix::fs::symlink;
use std::time::Duration;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use tokio::time::timeout;

use super::*;

const INI: &str = "# servers\n[Real Servers]\n10.0.0.4\n10.0.0.2\n";
const YAML: &str = "\
apiVersion: ulb.dev/v1alpha1
kind: UdpBalancer
metadata: {name: coap}
spec:
  addresses: [10.0.0.1]
  ports:
    - port: 5683
  backends:
    static:
      - address: 10.0.0.4
      - address: 10.0.0.2
";
const JSON: &str = r#"{
	"apiVersion": "ulb.dev/v1alpha1", "kind": "UdpBalancer", "metadata": {"name": "coap"},
	"spec": {"addresses": ["10.0.0.1"], "ports": [{"port": 5683}],
		"backends": {"static": [{"address": "10.0.0.4"}, {"address": "10.0.0.2"}]}}
}
"#;

fn ini() -> Format {
    Format::Ini(VirtualServer::new("10.0.0.1".parse().unwrap(), &[5683]).unwrap())
}

fn parse(format: Format, content: impl AsRef<[u8]>) -> Result<Config, String> {
    let file = ConfigFile { path: "file".into(), format, content: Vec::new() };
    file.parse(content.as_ref()).map_err(|error| error.to_string())
}

fn another(manifest: &str) -> String {
    manifest.replace("coap", "dns").replace("5683", "53")
}

#[track_caller]
fn assert_refused(format: Format, content: &str, line: u64, words: &str) {
    let error = parse(format, content).unwrap_err();
    assert!(error.starts_with(&format!("file: line {line}: ")) && error.contains(words), "{error}");
}

#[test]
fn every_encoding_and_line_end_reads_alike() {
    for (format, text) in
        [(ini as fn() -> Format, INI), (|| Format::Manifests, YAML), (|| Format::Manifests, JSON)]
    {
        let expected = parse(format(), text).unwrap();
        let backends = &expected.balancers.values().next().unwrap().backends;
        assert_eq!(Vec::from_iter(backends.iter().map(|backend| &backend.name)), ["10.0.0.4", "10.0.0.2"]);
        for (mark, line_end) in [("", "\r\n"), ("", "\r"), ("\u{feff}", "\n"), ("\u{feff}", "\r\n")] {
            let text = format!("{mark}{}", text.replace('\n', line_end));
            let utf16 = |order: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(order).collect();
            for bytes in [text.clone().into_bytes(), utf16(u16::to_le_bytes), utf16(u16::to_be_bytes)] {
                assert_eq!(parse(format(), &bytes).as_ref(), Ok(&expected), "{bytes:?}");
            }
        }
    }
}

#[test]
fn an_ini_file_may_hold_comments_values_indentation_and_other_sections() {
    let untidy = b"; caf\xe9\n[Other]\n10.0.0.9\nkey = [1]\n\n  [ real  SERVERS ] # all\n\t10.0.0.4 = old\n\
                   #10.0.0.5\n   10.0.0.2 ; new\n[DEFAULT]\n10.0.0.8";
    assert_eq!(parse(ini(), untidy), Ok(parse(ini(), INI).unwrap()));
}

#[test]
fn a_broken_ini_file_is_refused_with_its_line() {
    assert_refused(ini(), "", 1, "no section [Real Servers]");
    assert_refused(ini(), "[Servers]\n10.0.0.2", 1, "no section [Real Servers]");
    assert_refused(ini(), "\n[Real Servers]\n# none", 2, "is empty");
    assert_refused(ini(), "\n10.0.0.2", 2, "in no section");
    assert_refused(ini(), "[Real Servers\n10.0.0.2", 1, "closing ]");
    assert_refused(ini(), "[Real Servers] 10.0.0.2\n10.0.0.3", 1, "a line of its own");
    for (line, words) in [
        ("10.0.0.4", "listed twice"),
        ("fd00::2", "needs IPv4 servers"),
        ("10.0.0.3:5683", "not an IP address"),
        ("10.0.0.3 10.0.0.5", "not an IP address"),
        ("[fd00::2]", "without brackets"),
        ("224.0.0.1", "unicast"),
        ("10.0.0.1", "the virtual server itself"),
        ("\x1b[2J", "\\u{1b}[2J"),
    ] {
        assert_refused(ini(), &format!("{INI}{line}"), 5, words);
    }
}

#[test]
fn several_manifests_read_alike_in_every_container() {
    let expected =
        parse(Format::Manifests, format!("---\n{YAML}---\n# nothing\n---\n{}", another(YAML))).unwrap();
    assert_eq!(Vec::from_iter(expected.balancers.keys()), ["default/coap", "default/dns"]);
    let other = another(JSON);
    for text in [
        format!("{JSON}{other}"),
        format!("{JSON}---\n{other}"),
        format!("[{JSON},{other}]"),
        format!(r#"{{"apiVersion": "v1", "items": [{JSON},{other}], "kind": "List"}}"#),
        format!("{YAML}  affinity:\nstatus: {{conditions: []}}\n---\n{other}"),
    ] {
        assert_eq!(parse(Format::Manifests, &text).as_ref(), Ok(&expected), "{text}");
    }
}

#[test]
fn a_broken_manifest_is_refused_with_its_line_and_field() {
    for (old, new, line, words) in [
        (YAML, "# nothing\n", 1, "no UdpBalancer"),
        (YAML, "\njust words", 2, "expected a manifest"),
        ("UdpBalancer", "Service", 2, "kind: must be UdpBalancer"),
        ("v1alpha1", "v2", 1, "must be ulb.dev/v1alpha1"),
        ("{name: coap}", "{}", 3, "metadata.name"),
        ("[10.0.0.1]", "[10.0.0.256]", 5, "spec.addresses[0]: invalid IP address syntax in \"10.0.0.256\""),
        ("addresses: [10.0.0.1]", "addressesFrom: {nodes: {}}", 5, "needs a cluster"),
        ("5683", "0", 7, "spec.ports[0].port: must be from 1 to 65535"),
        ("5683", "70000", 7, "spec.ports[0].port"),
        ("    - port", "\t- port", 7, "not valid YAML"),
        ("  backends:", "  algoritm: Maglev\n  backends:", 8, "unknown field `algoritm`"),
        ("  backends:", "  affinity.by: Address\n  backends:", 8, "unknown field `affinity.by`"),
        ("  backends:", "  ports: []\n  backends:", 8, "duplicate"),
        ("    static:", "    services: [{name: x}]\n    static:", 9, "services: needs a cluster"),
        ("    static:", "    service: {name: x}\n    static:", 9, "needs a cluster"),
        ("10.0.0.2", "10.0.0.4", 11, "listed twice"),
        ("10.0.0.2\n", "10.0.0.2\nsourceRanges: []", 12, "unknown field `sourceRanges`"),
    ] {
        assert_refused(Format::Manifests, &YAML.replace(old, new), line, words);
    }
}

#[test]
fn balancers_that_share_a_name_or_an_address_and_port_are_refused() {
    assert_refused(
        Format::Manifests,
        &format!("{YAML}---\n{}", YAML.replace("5683", "53")),
        15,
        "defined twice",
    );
    let rival = JSON.replace("coap", "dns");
    assert_refused(Format::Manifests, &format!("{JSON}{rival}"), 8, "10.0.0.1:5683 is taken by default/coap");
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn a_damaged_file_is_read_or_refused_with_a_line(at in 0..JSON.len(), junk in "[ -~\n\té]{0,4}", cut in 0..9usize) {
        for (format, text) in [(ini(), INI), (Format::Manifests, YAML), (Format::Manifests, JSON)] {
            let at = at % text.len();
            let damaged = format!("{}{junk}{}", &text[..at], &text[text.len().min(at + cut)..]);
            if let Err(error) = parse(format, damaged) {
                prop_assert!(error.starts_with("file: line ") && !error.starts_with("file: line 0"), "{error}");
            }
        }
    }
}

async fn next(versions: &mut reload::Versions) -> Result<String, String> {
    let content = timeout(Duration::from_secs(20), versions.next()).await.expect("no new version");
    content.map(|bytes| String::from_utf8(bytes).unwrap())
}

#[tokio::test]
async fn a_change_is_seen_in_place_by_rename_through_a_swapped_symlink_and_after_a_deletion() {
    let dir = tempfile::tempdir().unwrap();
    let at = |name: &str| dir.path().join(name);
    let point_at = |version: &str| {
        fs::create_dir(at(version)).unwrap();
        fs::write(at(version).join("file"), version).unwrap();
        symlink(version, at("next")).unwrap();
        fs::rename(at("next"), at("data")).unwrap();
    };
    point_at("v1");
    let path = at("data/file");
    let versions = &mut reload::Versions::after(&path, b"v1".to_vec());

    fs::write(&path, "v2").unwrap();
    assert_eq!(next(versions).await.unwrap(), "v2");
    fs::write(at("new"), "v3").unwrap();
    fs::rename(at("new"), &path).unwrap();
    assert_eq!(next(versions).await.unwrap(), "v3");
    point_at("v4");
    assert_eq!(next(versions).await.unwrap(), "v4");
    fs::remove_file(&path).unwrap();
    assert!(next(versions).await.unwrap_err().contains("No such file"));
    fs::write(&path, "v5").unwrap();
    assert_eq!(next(versions).await.unwrap(), "v5");
}

#[tokio::test]
async fn a_file_is_not_taken_while_its_writer_pauses() {
    let mut writer = tempfile::NamedTempFile::new().unwrap();
    let versions = &mut reload::Versions::after(writer.path(), Vec::new());
    writer.write_all(b"half").unwrap();
    assert!(timeout(Duration::from_secs(1), versions.next()).await.is_err());
    writer.write_all(b" and half").unwrap();
    let _closed = writer.into_temp_path();
    assert_eq!(next(versions).await.unwrap(), "half and half");
}
