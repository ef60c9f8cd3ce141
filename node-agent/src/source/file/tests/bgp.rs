//! Peers, their passwords, and the references to both.

use ulb_core::desired::{Password, PeerAddress};

use super::*;

const PEER: &str = "\
apiVersion: ulb.dev/v1alpha1
kind: BgpPeer
metadata: {name: tor}
spec:
  address: 10.0.0.9
  asn: 64512
  localAsn: 4200000000
  passwordSecret: {name: key}
";
const SECRET: &str = "apiVersion: v1\nkind: Secret\nmetadata: {name: key}\nstringData: {password: sesame}\n";

fn file(documents: &[&str]) -> String {
    documents.join("---\n")
}

#[test]
fn a_peer_gets_its_secrets_password_in_any_order_and_either_form() {
    let encoded =
        SECRET.replace("stringData: {password: sesame}", "type: Opaque\ndata: {password: c2VzYW1lCg==}");
    for documents in [[YAML, PEER, SECRET], [&encoded, PEER, YAML]] {
        let config = parse(Format::Manifests, file(&documents)).unwrap();
        let peer = &config.bgp_peers["tor"];
        assert_eq!((peer.address, peer.local_asn), (PeerAddress::Fixed([10, 0, 0, 9].into()), 4_200_000_000));
        assert_eq!(peer.password, Some(Password(b"sesame".to_vec())));
        assert!(!format!("{config:?}").contains("115, 101, 115"));
    }
}

#[test]
fn a_broken_reference_or_peer_is_refused_at_its_line() {
    let announcing = |announce| format!("{YAML}  announce: {announce}\n");
    let refused =
        |documents: &[&str], line, words| assert_refused(Format::Manifests, &file(documents), line, words);
    refused(&[PEER, YAML], 8, "no Secret \"key\"");
    refused(&[&announcing("{mode: Bgp}")], 12, "needs a BgpPeer");
    refused(&[&announcing("{mode: Bgp, bgp: {peers: [tro]}}"), PEER, SECRET], 12, "no BgpPeer \"tro\"");
    refused(&[PEER, PEER, SECRET, YAML], 12, "defined twice");
    refused(&[PEER, &PEER.replace("tor", "other"), SECRET, YAML], 13, "the same router");
    refused(&[&format!("{PEER}  nodeSelector: {{}}\n"), SECRET, YAML], 9, "needs a cluster");
    refused(&[&PEER.replace("64512", "0"), SECRET, YAML], 6, "spec.asn");
}

#[test]
fn no_error_quotes_a_password() {
    let long = format!("stringData: {{password: {}}}", "sesame".repeat(14));
    for content in
        ["stringData: sesame", "data: {password: sesame!}", "password: sesame", "data: [sesame]", &long]
    {
        let secret = SECRET.replace("stringData: {password: sesame}", content);
        let error = parse(Format::Manifests, file(&[&secret, PEER, YAML])).unwrap_err();
        assert!(error.contains("password") && !error.contains("sesame"), "{error}");
    }
    let peer = PEER.replace("passwordSecret: {name: key}", "password: sesame");
    let error = parse(Format::Manifests, file(&[&peer, YAML])).unwrap_err();
    assert!(error.contains("passwordSecret") && !error.contains("sesame"), "{error}");
}

#[test]
fn only_a_routed_balancer_may_have_a_port_of_bfds() {
    let (with_bfd, balancer) = (format!("{PEER}  bfd: {{}}\n"), YAML.replace("5683", "4784"));
    assert_refused(Format::Manifests, &file(&[&balancer, &with_bfd, SECRET]), 6, "needs UDP port 4784");
    let routed = format!("{balancer}  announce: {{mode: Bgp}}\n");
    for documents in [[&balancer, PEER, SECRET], [&routed, &with_bfd, SECRET]] {
        parse(Format::Manifests, file(&documents)).unwrap();
    }
}
