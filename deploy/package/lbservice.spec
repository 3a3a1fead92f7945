# Packs the tree that build.py has made, and changes nothing in it.
%global __os_install_post %{nil}
%global debug_package %{nil}
%global _build_id_links none
%global _binary_payload w6.gzdio

Name: lbservice
Version: %{lbservice_version}
Release: 1
Summary: %{lbservice_summary}
# rpm demands the field. The licences of the parts are in /opt/lbservice/share.
License: Unspecified
AutoReqProv: no
Requires: glibc >= %{glibc}

%description
%{lbservice_description}

%install
cp -a %{tree}/. %{buildroot}

%files
%defattr(-,root,root,-)
%dir /etc/lbservice
/opt/lbservice
/usr/bin/lbservice
/usr/lib/systemd/system/*
/usr/share/bash-completion/completions/lbservice
/usr/share/zsh/vendor-completions/_lbservice
/usr/share/lbservice
%doc /usr/share/doc/lbservice

%pre
%include %{steps}
if [ "$1" = 1 ]; then refuse_install_by_hand; fi

# Only now have the files of the release before gone.
%posttrans
%include %{steps}
restart_if_running "systemctl restart lbservice"

%preun
%include %{steps}
if [ "$1" = 0 ]; then stop_for_good; fi

%postun
%include %{steps}
if [ "$1" = 0 ]; then forget_units; fi
