# Installs or upgrades lbservice; see docs/deploying.md. Add --become unless you log in as root.
# Give -e package=FILE.deb -e settings=FILE.toml, and if you wish -e default=ADDRESS or -e default=none.
- name: Roll out lbservice
  hosts: lbservice
  gather_facts: false
  serial: [1, 5, 20%]
  max_fail_percentage: 0

  tasks:
    - name: Copy the package
      ansible.builtin.copy: {src: "{{ package }}", dest: /var/cache/lbservice.deb, mode: "0644"}

    # Not the apt module, which needs python3-apt and would fetch it.
    - name: Install it, which hands a running service over to the new version
      ansible.builtin.command: dpkg --install --skip-same-version /var/cache/lbservice.deb
      environment: {LC_ALL: C}
      register: dpkg
      changed_when: "'Setting up' in dpkg.stdout"

    - name: Check and copy the settings
      ansible.builtin.copy:
        src: "{{ settings }}"
        dest: /etc/lbservice/lbservice.toml
        mode: "0600"
        validate: lbservice check-config --json --config %s
      notify: Reload

    - name: Start the units
      ansible.builtin.systemd: {name: "{{ item }}", enabled: true, state: started}
      loop: [lbservice.socket, lbservice.service]

    - name: Reload before the settings are judged
      ansible.builtin.meta: flush_handlers

    - name: Wait until every pool is ok
      ansible.builtin.command: lbservice status --check
      register: status
      until: status.rc == 0
      retries: 20
      delay: 3
      changed_when: false

    - name: Set the default server
      when: default is defined
      ansible.builtin.command: lbservice set-default --json {{ '--none' if default == 'none' else default | quote }}
      register: answer
      changed_when: answer.rc == 0 and (answer.stdout | from_json).changed

  handlers:
    # Unlike systemctl reload, this fails if the service refuses the file. Exit 3: its site is not up yet.
    - name: Reload
      ansible.builtin.command: lbservice reload
      register: reloaded
      until: reloaded.rc != 3
      retries: 10
      delay: 3
