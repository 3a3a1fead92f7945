# Installs or upgrades lbservice, and puts the kubelet behind it; see docs/deploying.md.
# Give -e package=FILE.deb or FILE.rpm. Add --become unless you log in as root.
- name: Roll out lbservice
  hosts: lbservice
  gather_facts: false
  serial: [1, 5, 20%]
  max_fail_percentage: 0
  vars:
    adopts: "{{ adopt | default(true) | bool }}"
    kind: "{{ package | splitext | last }}"
    copy: /var/cache/lbservice{{ kind }}
    # Holds the checksum of the last package that was installed and is known to run.
    done: /var/cache/lbservice.done
    next_settings: /etc/lbservice/next.toml
    # Neither needs a network, unlike the apt and dnf modules. Both also take a rebuild of the same version.
    install:
      .deb: dpkg --install
      .rpm: rpm --upgrade --replacepkgs --replacefiles --oldpackage
    installed:
      .deb: dpkg-query --show --showformat='${Status}' lbservice | grep -qx 'install ok installed'
      .rpm: rpm --query --quiet lbservice

  tasks:
    - name: Copy the package
      ansible.builtin.copy: {src: "{{ package }}", dest: "{{ copy }}", mode: "0644"}
      register: copied

    - name: See whether this very package is in place
      ansible.builtin.shell: "{{ installed[kind] }} && grep -qsx {{ copied.checksum }} {{ done }}"
      register: in_place
      changed_when: false
      failed_when: false

    - name: Install it, which hands a running service over to the new version
      when: in_place.rc != 0
      ansible.builtin.shell: rm -f {{ done }} && {{ install[kind] }} {{ copy }}
      register: installing
      # New settings may be what the new version needs, so the last word comes after them.
      failed_when: installing.rc != 0 and (settings is undefined or 'old process is still running' not in installing.stderr)

    - name: Check and copy the settings
      when: settings is defined
      block:
        - name: Put them where the unit could read them
          ansible.builtin.copy: {src: "{{ settings }}", dest: "{{ next_settings }}", mode: "0600"}
        - name: Check them
          ansible.builtin.command: lbservice check-config {{ next_settings }}
          changed_when: false
        - name: Put them in place
          ansible.builtin.copy: {src: "{{ next_settings }}", remote_src: true, dest: /etc/lbservice/lbservice.toml, mode: "0600"}
          register: new_settings

    # rpm reports success even when a package's script has failed.
    - name: Finish an upgrade that the old settings stopped
      when: "'old process is still running' in installing.stderr | default('')"
      ansible.builtin.shell: lbservice check-config /etc/lbservice/lbservice.toml && {{ install[kind] }} {{ copy }}

    - name: Start the units
      when: settings is defined or not adopts
      ansible.builtin.systemd: {name: "{{ item }}", enabled: true, state: started}
      loop: [lbservice.socket, lbservice.service]

    # Unlike systemctl reload, this fails if the service refuses the file. Exit 3: its site is not up yet.
    - name: Reload
      when: new_settings is changed
      ansible.builtin.shell: systemctl start lbservice-secrets.service && lbservice reload
      register: reloaded
      until: reloaded.rc != 3
      retries: 10
      delay: 3

    - name: Put the kubelet behind it
      when: adopts
      ansible.builtin.command: lbservice adopt --json --timeout {{ adopt_timeout | default('2m') | quote }}
      register: adopted
      changed_when: adopted.rc == 0 and (adopted.stdout | from_json).changed

    # Degraded will do: a drained or failed server is no fault of this node's.
    - name: Wait until the installed version runs, and every pool has a good server
      ansible.builtin.shell: lbservice --version && lbservice status --json
      register: status
      vars:
        pools: "{{ (status.stdout_lines[1:] | join | from_json).pools }}"
      until: >-
        status.rc == 0 and not pools | rejectattr('status', 'in', ['ok', 'degraded']) | list
        and pools[0].version == status.stdout_lines[0].split()[1]
      retries: 20
      delay: 3
      changed_when: false

    - name: Set the default server
      when: default is defined
      ansible.builtin.command: lbservice set-default --json {{ '--none' if default == 'none' else default | quote }}
      register: answer
      changed_when: answer.rc == 0 and (answer.stdout | from_json).changed

    - name: Note that this package runs
      ansible.builtin.copy: {content: "{{ copied.checksum }}\n", dest: "{{ done }}", mode: "0644"}
